#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

// Which files of a dataset's repository hold rows, and which split each belongs to, by the rules of the
// `datasets` library. Paths are relative to the repository.
namespace lathe {

using FileNames = std::vector<std::string>;
using Splits = std::map<std::string, FileNames>;  // none is empty

// The format that a file's extensions show, such as "json" for a.jsonl.gz. Empty unless it may hold rows.
std::string_view data_format(std::string_view path);

// `**` stands for any number of folders. Wildcards match no hidden name, and no folder that starts with "__".
bool matches_glob(const std::string& pattern, const std::string& path);

// "train", "validation" or "test", for each that `name` holds a word for, as "dev" in "qa_dev.csv".
std::vector<std::string> splits_named_in(std::string_view name);

// Sorts those of `files` that are in `folder` by their names. `folder` is empty or ends in a slash.
Splits infer_splits(const FileNames& files, const std::string& folder);

}  // namespace lathe
