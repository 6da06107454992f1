#pragma once

#include <memory>
#include <vector>

#include "dist/ranks.h"
#include "graph/program.h"
#include "runtime/batch.h"
#include "train/batch_source.h"

namespace lathe {

// Of one step, over all ranks.
struct TokenCounts {
  int64_t tokens = 0;  // a shared prompt counts once
  int64_t trained_tokens = 0;
  double squared_lengths = 0;  // summed over the sequences
};

// This rank's share of a step's examples, packed into micro-batches for gradient accumulation. Every rank has
// the same number of them, at least one, so some may be empty.
struct PackedStep {
  std::vector<Batch> batches;
  TokenCounts counts;
  // As in StepBatch.
  std::shared_ptr<Objective> objective;
  double divisor = 1;
  int64_t passes = 1;
};

// For a program with these options. Dropout depends on `seed`, `step` and each example's index, and not on
// how the examples are shared out or packed.
PackedStep pack_step(const StepBatch& batch, const CompileOptions& options, Ranks& ranks, uint64_t seed,
                     int64_t step);

}  // namespace lathe
