#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "hub/dataset/files.h"

namespace lathe {

// An entry of `configs`, in the YAML at the top of a dataset's README.md.
struct DatasetConfig {
  std::string name;
  bool is_default = false;
  std::string folder;                        // data_dir: empty, or with a final slash
  Splits patterns;                           // data_files; if empty, the files' names give the splits
  std::vector<std::string> reading_options;  // other keys, such as `sep`

  // Those of `files` that it holds.
  Splits splits(const FileNames& files) const;
};

// Throws InputError, which starts with `origin`, if the YAML is malformed.
std::vector<DatasetConfig> read_dataset_card(std::string_view card, const std::string& origin);

}  // namespace lathe
