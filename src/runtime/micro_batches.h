#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "graph/program.h"
#include "runtime/batch.h"

namespace lathe {

// Examples that may start with the same prompt. Each has an entry in all three lists.
struct ExampleGroup {
  std::vector<Example> examples;
  std::vector<int64_t> indices;  // what Batch::examples calls them
  std::vector<uint64_t> keys;    // for dropout. The common start has the first one's, shared or not
};

// Packs groups into micro-batches for a program with these options. If it shares prompts, a group's common
// start is a sequence of its own. A group that is too large is split, and each part repeats the prompt; with
// `keep_whole` that is an error.
std::vector<Batch> pack_groups(std::span<const ExampleGroup> groups, const CompileOptions& program,
                               bool keep_whole);

}  // namespace lathe
