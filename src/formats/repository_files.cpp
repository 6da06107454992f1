#include "formats/repository_files.h"

#include <algorithm>
#include <fstream>

#include "core/error.h"

namespace lathe {

bool stays_inside(std::string_view name) {
  if (name.empty() || name.front() == '/') return false;
  if (std::any_of(name.begin(), name.end(), [](unsigned char c) { return c < ' ' || c == '\\'; }))
    return false;
  const Path path(name);
  return std::none_of(path.begin(), path.end(),
                      [](const Path& part) { return part.empty() || part == "." || part == ".."; });
}

void refuse_lfs_pointer(const Path& path, std::string_view bytes) {
  if (!bytes.starts_with("version https://git-lfs")) return;
  fail_input("{}: is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.",
             path.string());
}

bool is_present(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

std::string read_start(const Path& path, size_t count) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return {};
  std::string start(count, '\0');
  std::ifstream file(path, std::ios::binary);
  start.resize(file.read(start.data(), std::ssize(start)).gcount());
  return start;
}

}  // namespace lathe
