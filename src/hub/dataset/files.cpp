#include "hub/dataset/files.h"

#include <fnmatch.h>

#include <set>

#include "core/ascii.h"
#include "core/os/files.h"

namespace lathe {
namespace {

std::vector<std::string> split_at(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  for (size_t at = 0; at < text.size();) {
    const size_t end = std::min(text.find_first_of(separators, at), text.size());
    if (end > at) parts.emplace_back(text.substr(at, end - at));
    at = end + 1;
  }
  return parts;
}

std::string_view base_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

bool matches_part(const std::string& pattern, const std::string& name, bool is_folder) {
  if (is_folder && name.starts_with("__") && !pattern.starts_with("__")) return false;
  return ::fnmatch(pattern.c_str(), name.c_str(), FNM_PERIOD) == 0;
}

// data/SPLIT-00000-of-00001.parquet, as push_to_hub() names its files.
std::vector<std::string> split_of_shard(const std::string& path) {
  const std::string digits = "[0-9][0-9][0-9][0-9][0-9]", shard = "-" + digits + "-of-" + digits + "*.*";
  if (!matches_glob("data/*" + shard, path)) return {};
  const std::string name(base_name(path));
  size_t dash = name.find('-');
  while (::fnmatch(shard.c_str(), name.c_str() + dash, 0) != 0) dash = name.find('-', dash + 1);
  return {name.substr(0, dash)};
}

std::vector<std::string> splits_of_folders(const std::string& path) {
  return splits_named_in(Path(path).parent_path().string());
}

std::vector<std::string> splits_of_file_name(const std::string& path) {
  return splits_named_in(base_name(path));
}

std::vector<std::string> only_split(const std::string& /*path*/) { return {"train"}; }

}  // namespace

std::string_view data_format(std::string_view path) {
  const std::string name = lower_case(base_name(path));
  if (is_one_of(name, {"config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}))
    return "";
  const std::vector<std::string> parts = split_at(name, ".");
  for (size_t i = parts.size(); i-- > 1;) {
    if (is_one_of(parts[i], {"json", "jsonl", "ndjson"})) return "json";
    for (const std::string_view format : {"parquet", "arrow", "csv", "tsv", "txt"}) {
      if (parts[i] == format) return format;
    }
  }
  return "";
}

bool matches_glob(const std::string& pattern, const std::string& path) {
  const std::vector<std::string> names = split_at(path, "/");
  // matched[i]: the pattern so far matches the first i names.
  std::vector<bool> matched(names.size() + 1);
  matched[0] = true;
  for (const std::string& part : split_at(pattern, "/")) {
    if (part == ".") continue;
    const bool is_deep = part == "**";
    std::vector<bool> next = is_deep ? matched : std::vector<bool>(matched.size());
    for (size_t i = 0; i < names.size(); ++i) {
      if ((is_deep ? next[i] : matched[i]) && matches_part(part, names[i], i + 1 < names.size()))
        next[i + 1] = true;
    }
    matched = std::move(next);
  }
  return matched.back();
}

std::vector<std::string> splits_named_in(std::string_view name) {
  std::set<std::string> splits;
  for (const std::string& word : split_at(name, "/-._ 0123456789")) {
    if (is_one_of(word, {"train", "training"})) splits.insert("train");
    if (is_one_of(word, {"validation", "valid", "dev", "val"})) splits.insert("validation");
    if (is_one_of(word, {"test", "testing", "eval", "evaluation"})) splits.insert("test");
  }
  return {splits.begin(), splits.end()};
}

Splits infer_splits(const FileNames& files, const std::string& folder) {
  Splits splits;
  // The first rule that places any file is the only one.
  for (const auto rule : {split_of_shard, splits_of_folders, splits_of_file_name, only_split}) {
    for (const std::string& file : files) {
      if (!file.starts_with(folder)) continue;
      const std::string path = file.substr(folder.size());
      if (!matches_glob("**", path)) continue;
      for (const std::string& split : rule(path)) splits[split].push_back(file);
    }
    if (!splits.empty()) break;
  }
  return splits;
}

}  // namespace lathe
