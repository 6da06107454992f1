#pragma once

#include <string>
#include <utility>
#include <vector>

namespace lathe {

// What a bug report needs besides `lathe info`: the compiler, the system, the CPU, NVIDIA's libraries, and
// the variables that steer Lathe. It holds no paths, names or keys.
std::vector<std::pair<std::string, std::string>> system_report();

}  // namespace lathe
