#include "core/os/cgroup.h"

#include <fstream>

namespace lathe {

std::vector<Path> cgroup_folders(const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream groups("/proc/self/cgroup");
  // Lines are "ID:CONTROLLERS:PATH", with no controllers in version 2.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos)
      continue;
    Path folder = Path("/sys/fs/cgroup") / (controllers.empty() ? "" : controller);
    folders.push_back(folder);
    for (const Path& part : Path(path).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

}  // namespace lathe
