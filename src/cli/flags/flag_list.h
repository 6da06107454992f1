#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lathe::cli {

// The flags that a command's help lists. A command declares them as it runs, so to learn them it is run with
// kRequest as its last argument: Flags::parse() then throws this, before any work is done.
struct FlagList {
  static constexpr std::string_view kRequest{"\0", 1};  // no real argument can hold a NUL

  struct Entry {
    std::string help;
    std::string type;  // of its value, as the help shows it; empty for a switch
    std::vector<std::string> choices;
  };

  std::map<std::string, Entry> named;
  std::optional<Entry> positional;
};

}  // namespace lathe::cli
