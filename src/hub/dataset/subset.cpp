#include "hub/dataset/subset.h"

#include <optional>
#include <set>
#include <utility>

#include "core/error.h"

namespace lathe {
namespace {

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
  FileNames others;
  for (std::string& file : std::exchange(choice.files, {}))
    (data_format(file) == kept ? choice.files : others).push_back(std::move(file));
  if (!others.empty())
    choice.warnings.push_back(fmt::format("only its {} files are read, and not {}", kept, some_of(others)));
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

}  // namespace

FileNames names_of(const Splits& splits) {
  FileNames names;
  for (const auto& split : splits) names.push_back(split.first);
  return names;
}

DatasetChoice take_preferred(const Subset& subset, DatasetSplit preferred, const DatasetContents& contents) {
  const std::string uri = contents.uri + (subset.path.empty() ? "" : "/" + subset.path);
  if (subset.splits.empty())
    fail_input("{}: holds no data files. The dataset has {}.", uri, some_of(contents.files));
  if (const auto split = find_split(subset.splits, preferred)) return take_split(subset, *split);
  const FileNames names = names_of(subset.splits);
  if (names.size() > 1)
    fail_input("{0}: has the splits {1}. Name one, as in {0}/{2}.", uri, some_of(names), names.front());
  DatasetChoice choice = take_split(subset, names.front());
  if (splits_named_in(Path(subset.path).filename().string()).empty()) {
    choice.warnings.push_back(fmt::format("it has no split for {}, so its only split, \"{}\", is read",
                                          preferred == DatasetSplit::train ? "training" : "evaluation",
                                          names.front()));
  }
  return choice;
}

DatasetChoice take_split(const Subset& subset, const std::string& split) {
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

}  // namespace lathe
