#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/os/files.h"

namespace lathe {

// Named files held in memory, such as those of a tokenizer.
struct FileSet {
  // Reads those of `names` that exist in the folder. Each may have up to kLargestSettingsFile bytes.
  static FileSet read(const Path& folder, const std::vector<Path>& names);

  // Null if there is no such file.
  const std::string* find(const Path& name) const;
  // What to call a file in messages.
  std::string path_of(const Path& name) const { return (origin / name).string(); }

  // Creates the folders that it needs.
  void write(const Path& folder) const;

  Path origin;                           // the folder, or the file, that they came from
  std::map<Path, std::string> contents;  // by relative path
};

}  // namespace lathe
