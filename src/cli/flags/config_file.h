#pragma once

#include <optional>
#include <string>
#include <vector>

namespace lathe::cli {

// One `flag: value` of a --config file.
struct ConfigEntry {
  std::string place;                              // "FILE:LINE: ", to begin a message
  std::string key;                                // with hyphens for underscores
  std::optional<std::vector<std::string>> words;  // none unless it is a plain value or a list of them
  bool is_list = false;
};

std::vector<ConfigEntry> read_config_file(const std::string& file);

}  // namespace lathe::cli
