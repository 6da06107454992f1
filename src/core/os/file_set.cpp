#include "core/os/file_set.h"

#include "core/limits.h"

namespace lathe {

FileSet FileSet::read(const Path& folder, const std::vector<Path>& names) {
  FileSet files{folder};
  for (const Path& name : names) {
    if (std::filesystem::exists(folder / name)) files.contents[name] = read_small_file(folder / name);
  }
  return files;
}

const std::string* FileSet::find(const Path& name) const {
  const auto found = contents.find(name);
  return found == contents.end() ? nullptr : &found->second;
}

void FileSet::write(const Path& folder) const {
  for (const auto& [name, bytes] : contents) {
    make_folder((folder / name).parent_path());
    write_file(folder / name, bytes);
  }
}

}  // namespace lathe
