#pragma once

#include <cstdlib>
#include <string>

#include "core/error.h"
#include "core/os/files.h"

namespace lathe {

// A folder that lasts as long as the object.
class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::error_code error;
    std::string pattern = (std::filesystem::temp_directory_path(error) / "lathe-XXXXXX").string();
    if (error || ::mkdtemp(pattern.data()) == nullptr)
      fail("cannot create a temporary folder. Set TMPDIR to a folder that can be written to.");
    path_ = pattern;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const Path& path() const { return path_; }
  Path operator/(const Path& name) const { return path_ / name; }

  Path write(const Path& name, std::string_view bytes) const {
    make_folder((path_ / name).parent_path());
    write_file(path_ / name, bytes);
    return path_ / name;
  }

 private:
  Path path_;
};

}  // namespace lathe
