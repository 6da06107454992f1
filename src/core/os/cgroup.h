#pragma once

#include <string>
#include <vector>

#include "core/os/files.h"

namespace lathe {

// The folders of this process's control group and of those above it, any of which may set a limit.
// `controller` is "cpu" or "memory"; version 1 keeps a tree for each.
std::vector<Path> cgroup_folders(const std::string& controller);

}  // namespace lathe
