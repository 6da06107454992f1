#include "hub/dataset/card.h"

#include <yaml-cpp/yaml.h>

#include <set>

#include "core/ascii.h"
#include "core/error.h"
#include "core/os/files.h"

namespace lathe {
namespace {

// YAML's aliases let a short card name far more patterns than it spells out.
constexpr size_t kMostPatterns = 1 << 20;

// With its first line of dashes, so that YAML's line numbers are the file's.
std::string_view front_matter(std::string_view card) {
  card = without_bom(card);
  if (!trimmed(card).starts_with("---")) return {};
  const size_t end = card.find("\n---", card.find("---"));
  return end == card.npos ? std::string_view() : card.substr(0, end + 1);
}

class CardReader {
 public:
  DatasetConfig read_config(const YAML::Node& node) {
    DatasetConfig config{.name = node["config_name"].as<std::string>("default")};
    config.is_default = config.name == "default" || node["default"].as<bool>(false);
    const std::string folder = (Path(node["data_dir"].as<std::string>(".")) / "").lexically_normal();
    if (folder != ".") config.folder = folder;
    if (const YAML::Node files = node["data_files"]) read_data_files(files, config.patterns);
    for (const auto& entry : node) {
      const auto key = entry.first.as<std::string>();
      count(entry.first);
      if (!is_one_of(key, {"config_name", "default", "data_dir", "data_files", "description", "version"}))
        config.reading_options.push_back(key);
    }
    return config;
  }

 private:
  void count(const YAML::Node& node) {
    if (++items_ > kMostPatterns) throw YAML::Exception(node.Mark(), "too many patterns");
  }

  void read_patterns(const YAML::Node& node, FileNames& patterns) {
    count(node);
    if (!node.IsSequence()) return patterns.push_back(node.as<std::string>());
    for (const YAML::Node& pattern : node) {
      count(pattern);
      patterns.push_back(pattern.as<std::string>());
    }
  }

  // A pattern, a list of them, a list of {split, path}, or a map from splits to patterns.
  void read_data_files(const YAML::Node& node, Splits& patterns) {
    if (node.IsScalar()) return read_patterns(node, patterns["train"]);
    for (const auto& entry : node) {
      if (node.IsMap()) {
        read_patterns(entry.second, patterns[entry.first.as<std::string>()]);
      } else if (entry.IsMap()) {
        if (!entry["split"] || !entry["path"])
          throw YAML::Exception(entry.Mark(), "needs a split and a path");
        read_patterns(entry["path"], patterns[entry["split"].as<std::string>()]);
      } else {
        read_patterns(entry, patterns["train"]);
      }
    }
  }

  size_t items_ = 0;
};

}  // namespace

Splits DatasetConfig::splits(const FileNames& files) const {
  if (patterns.empty()) return infer_splits(files, folder);
  Splits found;
  for (const auto& [split, globs] : patterns) {
    std::set<std::string_view> taken;
    for (const std::string& glob : globs) {
      // A card may have thousands of patterns, and the repository as many files.
      const std::string start =
          folder + (glob.starts_with("./") ? "" : glob.substr(0, glob.find_first_of("*?[")));
      for (const std::string& file : files) {
        if (file.starts_with(start) && matches_glob(glob, file.substr(folder.size())) &&
            taken.insert(file).second)
          found[split].push_back(file);
      }
    }
  }
  return found;
}

std::vector<DatasetConfig> read_dataset_card(std::string_view card, const std::string& origin) {
  std::vector<DatasetConfig> configs;
  try {
    const YAML::Node root = YAML::Load(std::string(front_matter(card)));
    if (!root.IsMap() || !root["configs"]) return {};
    CardReader reader;
    for (const auto& node : root["configs"]) {
      // Older cards list only the names.
      if (root["configs"].IsSequence() && node.IsMap()) configs.push_back(reader.read_config(node));
    }
  } catch (const YAML::Exception& error) {
    fail_input("{}:{}: cannot read the configs: {}. Name a file or a glob in the dataset instead.", origin,
               error.mark.line + 1, error.msg);
  }
  if (configs.size() == 1) configs.front().is_default = true;
  return configs;
}

}  // namespace lathe
