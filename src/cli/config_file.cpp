#include "cli/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>

#include "core/error.h"
#include "core/files.h"

namespace lathe::cli {
namespace {

std::optional<std::vector<std::string>> plain_words(const YAML::Node& value) {
  if (value.IsScalar()) return std::vector{value.Scalar()};
  if (!value.IsSequence()) return {};
  for (const YAML::Node& item : value) {
    if (item.IsMap() || item.IsSequence()) return {};
  }
  return value.as<std::vector<std::string>>();
}

}  // namespace

std::vector<ConfigEntry> read_config_file(const std::string& file) {
  try {
    const YAML::Node root = YAML::Load(read_file(file));
    if (!root.IsMap() && !root.IsNull()) fail_input("{}: expected lines of the form 'flag: value'.", file);
    std::vector<ConfigEntry> entries;
    for (const auto& entry : root) {
      auto key = entry.first.as<std::string>();
      std::replace(key.begin(), key.end(), '_', '-');
      entries.push_back({fmt::format("{}:{}: ", file, entry.first.Mark().line + 1), key,
                         plain_words(entry.second), entry.second.IsSequence()});
    }
    return entries;
  } catch (const YAML::Exception& error) {
    fail_input("{}:{}: not valid YAML: {}", file, error.mark.line + 1, error.msg);
  }
}

}  // namespace lathe::cli
