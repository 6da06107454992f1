#pragma once

#include <string>
#include <vector>

#include "hub/dataset/card.h"
#include "hub/datasets.h"

namespace lathe {

struct DatasetContents {
  std::string uri;  // of the repository, with any revision
  FileNames files;  // sorted
  std::vector<DatasetConfig> configs;
};

struct DatasetChoice {
  FileNames files;
  std::string description;  // such as `config "main", split "train"`
  std::vector<std::string> warnings;
};

bool is_glob(const std::string& path);

// What `path` means: nothing, a glob, a config, a split, CONFIG/SPLIT, a folder or FOLDER/SPLIT. Throws
// InputError, which lists the choices, if it means nothing or several things.
DatasetChoice choose_dataset_files(DatasetContents contents, const std::string& path, DatasetSplit preferred);

}  // namespace lathe
