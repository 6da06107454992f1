#include "hub/dataset/choice.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "hub/dataset/subset.h"

namespace lathe {
namespace {

class Chooser {
 public:
  explicit Chooser(DatasetContents contents) : contents_(std::move(contents)) {
    const FileNames all = contents_.files;
    std::erase_if(contents_.files, [](const std::string& file) { return data_format(file).empty(); });
    if (!contents_.files.empty()) return;
    fail_input(
        "{}: has no Parquet, Arrow, JSON, CSV or text file, only {}. If the hub has converted it, add "
        "@refs/convert/parquet to its name.",
        contents_.uri, some_of(all));
  }

  DatasetChoice by_glob(const std::string& glob) const {
    DatasetChoice choice{contents_.files, "the pattern " + glob};
    std::erase_if(choice.files, [&](const std::string& file) { return !matches_glob(glob, file); });
    if (choice.files.empty())
      fail_input("{}: no data file matches {}. It has {}.", contents_.uri, glob, some_of(contents_.files));
    std::set<std::string> splits, configs, covering;
    for (const DatasetConfig& config : contents_.configs) {
      std::set<std::string> held;
      for (const auto& [name, files] : config.splits(choice.files)) {
        splits.insert(name);
        held.insert(files.begin(), files.end());
      }
      if (!held.empty()) (held.size() == choice.files.size() ? covering : configs).insert(config.name);
    }
    if (splits.empty()) {
      for (const auto& split : infer_splits(choice.files, "")) splits.insert(split.first);
    }
    if (splits.size() > 1) choice.warnings.push_back("the pattern mixes the splits " + some_of(splits));
    if (configs.size() > 1 && covering.empty())
      choice.warnings.push_back("the pattern mixes the configs " + some_of(configs));
    return choice;
  }

  DatasetChoice by_name(const std::string& path, DatasetSplit preferred) const {
    const size_t slash = path.rfind('/');
    const std::string parent = slash == path.npos ? "" : path.substr(0, slash), last = path.substr(slash + 1);
    if (path.empty() || find_config(path)) return take_preferred(subset_at(path), preferred, contents_);
    // The card's word on a split counts for more than a folder of that name.
    const bool has_parent =
        find_config(parent) || (parent.empty() ? contents_.configs.empty() : is_folder(parent));
    if (has_parent && (find_config(parent) || !is_folder(path))) {
      if (const Subset subset = subset_at(parent); subset.splits.contains(last))
        return take_split(subset, last);
    }
    if (is_folder(path)) return take_preferred(subset_at(path), preferred, contents_);
    const std::string configs =
        contents_.configs.size() > 1 ? " Its configs are " + config_names() + "." : "";
    if (!has_parent && parent.empty())
      fail_input("{}: has no file, folder or config \"{}\".{} Name a split as CONFIG/SPLIT.", contents_.uri,
                 path, configs);
    fail_input("{}: has no file, folder, config or split \"{}\".{}{} Its data files are {}.", contents_.uri,
               path, configs,
               has_parent ? " The splits there are " + some_of(names_of(subset_at(parent).splits)) + "." : "",
               some_of(contents_.files));
  }

 private:
  // The default one for an empty name.
  const DatasetConfig* find_config(const std::string& name) const {
    const auto is_meant = [&](const DatasetConfig& config) {
      return name.empty() ? config.is_default : config.name == name;
    };
    if (std::ranges::count_if(contents_.configs, is_meant) != 1) return nullptr;
    return &*std::ranges::find_if(contents_.configs, is_meant);
  }

  std::string config_names() const {
    FileNames names;
    for (const DatasetConfig& config : contents_.configs) names.push_back(config.name);
    return some_of(names);
  }

  FileNames files_in(const std::string& folder) const {
    FileNames files = contents_.files;
    std::erase_if(files, [&](const std::string& file) { return !file.starts_with(folder + "/"); });
    return files;
  }
  bool is_folder(const std::string& path) const { return !files_in(path).empty(); }

  Subset subset_of(const DatasetConfig& config, const FileNames& files) const {
    Subset subset{config.name, fmt::format("config \"{}\"", config.name), config.splits(files)};
    if (!config.reading_options.empty())
      subset.warnings.push_back("its card sets " + some_of(config.reading_options) +
                                ", which Lathe does not apply");
    return subset;
  }

  Subset subset_at(const std::string& path) const {
    if (const DatasetConfig* config = find_config(path)) return subset_of(*config, contents_.files);
    if (path.empty() && !contents_.configs.empty()) {
      fail_input("{0}: has several configs: {1}. Name one, as in {0}/{2}.", contents_.uri, config_names(),
                 contents_.configs.front().name);
    }
    const FileNames files = path.empty() ? contents_.files : files_in(path);
    // A folder's files keep the splits that the card gives them.
    std::vector<Subset> found;
    FileNames names;
    for (const DatasetConfig& config : contents_.configs) {
      Subset subset = subset_of(config, files);
      if (subset.splits.empty()) continue;
      subset.path = path;
      subset.description = fmt::format("folder {}, {}", path, subset.description);
      if (&config == find_config("")) return subset;
      found.push_back(std::move(subset));
      names.push_back(config.name);
    }
    if (found.size() == 1) return found.front();
    if (found.size() > 1) {
      fail_input("{0}: the folder {1} holds the configs {2}. Name one, as in {0}/{3}.", contents_.uri, path,
                 some_of(names), names.front());
    }
    if (path.empty()) return {"", "", infer_splits(files, ""), {}, true};
    Splits splits = infer_splits(files, path + "/");
    // The folder may be a split itself, or hold shards whose split only the whole path shows.
    const bool is_split = !splits_named_in(Path(path).filename().string()).empty() && splits.size() == 1;
    if (is_split || path == "data") splits = infer_splits(files, "");
    return {path, "folder " + path, std::move(splits), {}, true};
  }

  DatasetContents contents_;
};

}  // namespace

bool is_glob(const std::string& path) { return path.find_first_of("*?[") != path.npos; }

DatasetChoice choose_dataset_files(DatasetContents contents, const std::string& path,
                                   DatasetSplit preferred) {
  const Chooser chooser(std::move(contents));
  return is_glob(path) ? chooser.by_glob(path) : chooser.by_name(path, preferred);
}

}  // namespace lathe
