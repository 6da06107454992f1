#include "cli/flags/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>

#include "core/error.h"
#include "core/limits.h"

namespace lathe::cli {
namespace {

constexpr int64_t kLargestConfig = 1 << 20;

// Of a scalar, or of the scalars in a list.
int64_t text_bytes(const YAML::Node& value) {
  int64_t bytes = std::ssize(value.Scalar());
  for (size_t i = 0; value.IsSequence() && i < value.size(); ++i) bytes += 1 + std::ssize(value[i].Scalar());
  return bytes;
}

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
    const YAML::Node root = YAML::Load(read_small_file(file, kLargestConfig));
    if (!root.IsMap() && !root.IsNull()) fail_input("{}: expected lines of the form 'flag: value'.", file);
    std::vector<ConfigEntry> entries;
    int64_t bytes = 0;
    for (const auto& entry : root) {
      if ((bytes += text_bytes(entry.first) + text_bytes(entry.second)) > kLargestConfig)
        fail_input("{}: its aliases stand for too much text. Shorten it.", file);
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
