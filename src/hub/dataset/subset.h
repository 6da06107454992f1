#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <string>
#include <vector>

#include "hub/dataset/choice.h"

namespace lathe {

// A config, a folder or the whole repository: something that has splits.
struct Subset {
  std::string path;  // names it in a URI
  std::string description;
  Splits splits;
  std::vector<std::string> warnings;
  bool is_inferred = false;  // no config says what belongs together
};

DatasetChoice take_split(const Subset& subset, const std::string& split);
// Throws InputError, which lists the splits, if none stands out.
DatasetChoice take_preferred(const Subset& subset, DatasetSplit preferred, const DatasetContents& contents);

FileNames names_of(const Splits& splits);

// For a message: the first few, with commas.
template <class Names>
std::string some_of(const Names& names) {
  constexpr size_t kMost = 40;
  const std::vector<std::string> shown(names.begin(),
                                       std::next(names.begin(), std::min(names.size(), kMost)));
  return fmt::format("{}{}", fmt::join(shown, ", "),
                     names.size() > kMost ? fmt::format(" and {} more", names.size() - kMost) : "");
}

}  // namespace lathe
