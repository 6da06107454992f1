#include "hub/dataset_choice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <set>

#include "core/error.h"

namespace lathe {
namespace {

// A config, a folder or the whole repository: something that has splits.
struct Subset {
  std::string path;  // names it in a URI
  std::string description;
  Splits splits;
  std::vector<std::string> warnings;
  bool is_inferred = false;  // no config says what belongs together
};

template <class Names>
std::string some_of(const Names& names) {
  constexpr size_t kMost = 40;
  const std::vector<std::string> shown(names.begin(),
                                       std::next(names.begin(), std::min(names.size(), kMost)));
  return fmt::format("{}{}", fmt::join(shown, ", "),
                     names.size() > kMost ? fmt::format(" and {} more", names.size() - kMost) : "");
}

FileNames names_of(const Splits& splits) {
  FileNames names;
  for (const auto& split : splits) names.push_back(split.first);
  return names;
}

// The split of that name, or else the only one named like it, such as train_sft. Validation and test stand in
// for each other.
std::optional<std::string> find_split(const Splits& splits, DatasetSplit preferred) {
  const FileNames wanted = preferred == DatasetSplit::train        ? FileNames{"train"}
                           : preferred == DatasetSplit::validation ? FileNames{"validation", "test"}
                                                                   : FileNames{"test", "validation"};
  for (const std::string& name : wanted) {
    if (splits.contains(name)) return name;
    FileNames alike = names_of(splits);
    std::erase_if(alike, [&](const std::string& split) { return splits_named_in(split) != FileNames{name}; });
    if (!alike.empty()) return alike.size() == 1 ? std::optional(alike.front()) : std::nullopt;
  }
  return {};
}

// A repository often holds the same rows twice, as JSON and as Parquet. The commonest format wins.
void keep_one_format(DatasetChoice& choice) {
  const auto count = [&](std::string_view format) {
    return std::ranges::count(choice.files, format,
                              [](const std::string& file) { return data_format(file); });
  };
  const std::vector<std::string_view> formats = {"parquet", "arrow", "json", "csv", "tsv", "txt"};
  const std::string_view kept = std::ranges::max(formats, {}, count);
  const auto others = std::ranges::stable_partition(
      choice.files, [&](const std::string& file) { return data_format(file) == kept; });
  if (!others.empty())
    choice.warnings.push_back(fmt::format("only its {} files are read, and not {}", kept, some_of(others)));
  choice.files.erase(others.begin(), others.end());
}

// Folders such as en/ and fr/ are configs in all but name.
void warn_of_several_folders(DatasetChoice& choice) {
  std::set<std::string> folders;
  for (const std::string& file : choice.files) {
    Path folder;
    for (const Path& part : Path(file).parent_path()) {
      if (!splits_named_in(part.string()).empty()) break;
      folder /= part;
    }
    folders.insert(folder.empty() ? "." : folder.string());
  }
  if (folders.size() > 1)
    choice.warnings.push_back(
        fmt::format("the folders {} are read together. Name one to read it alone", some_of(folders)));
}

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
    if (path.empty() || find_config(path)) return take(subset_at(path), preferred);
    // The card's word on a split counts for more than a folder of that name.
    const bool has_parent =
        find_config(parent) || (parent.empty() ? contents_.configs.empty() : is_folder(parent));
    if (has_parent && (find_config(parent) || !is_folder(path))) {
      if (const Subset subset = subset_at(parent); subset.splits.contains(last)) return take(subset, last);
    }
    if (is_folder(path)) return take(subset_at(path), preferred);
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

  DatasetChoice take(const Subset& subset, DatasetSplit preferred) const {
    const std::string uri = contents_.uri + (subset.path.empty() ? "" : "/" + subset.path);
    if (subset.splits.empty())
      fail_input("{}: holds no data files. The dataset has {}.", uri, some_of(contents_.files));
    if (const auto split = find_split(subset.splits, preferred)) return take(subset, *split);
    const FileNames names = names_of(subset.splits);
    if (names.size() > 1)
      fail_input("{0}: has the splits {1}. Name one, as in {0}/{2}.", uri, some_of(names), names.front());
    DatasetChoice choice = take(subset, names.front());
    if (splits_named_in(Path(subset.path).filename().string()).empty()) {
      choice.warnings.push_back(fmt::format("it has no split for {}, so its only split, \"{}\", is read",
                                            preferred == DatasetSplit::train ? "training" : "evaluation",
                                            names.front()));
    }
    return choice;
  }

  static DatasetChoice take(const Subset& subset, const std::string& split) {
    DatasetChoice choice{
        subset.splits.at(split),
        fmt::format("{}{}split \"{}\"", subset.description, subset.description.empty() ? "" : ", ", split),
        subset.warnings};
    keep_one_format(choice);
    if (subset.is_inferred) warn_of_several_folders(choice);
    // A name such as train_eval.json belongs to two splits.
    for (const auto& [other, files] : subset.splits) {
      if (other == split) continue;
      const std::set<std::string> theirs(files.begin(), files.end());
      const auto shared =
          std::ranges::find_if(choice.files, [&](const auto& file) { return theirs.contains(file); });
      if (shared != choice.files.end())
        choice.warnings.push_back(fmt::format("{} is also in the split \"{}\"", *shared, other));
    }
    return choice;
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
