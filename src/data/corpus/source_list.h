#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/os/files.h"

// Megatron's ways of saying what to train on.
namespace lathe {

// One path of a list: a file, folder or hub dataset of text, a corpus, or the corpora of a folder in the
// order of their names.
struct ListedSource {
  std::vector<Path> files;
  bool holds_corpora = false;
  std::optional<double> weight;
};

// `words` is `PATH...` or `WEIGHT PATH WEIGHT PATH...`. Paths of weight 0 are left out.
std::vector<ListedSource> list_sources(const std::vector<std::string>& words);

// The words that a --data-file-list or --data-args-path file stands for.
std::vector<std::string> read_source_list(const Path& file);

// Where a split such as "98,1,1" cuts `count` items: training, validation and test lie between the four
// bounds.
std::array<int64_t, 4> split_bounds(const std::string& split, int64_t count);

}  // namespace lathe
