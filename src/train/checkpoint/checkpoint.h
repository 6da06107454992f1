#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/os/files.h"
#include "dist/ranks.h"
#include "train/optimizer.h"
#include "train/run.h"

// A checkpoint is the folder OUT/checkpoints/step-N, with a shard from each rank and checkpoint.json. That
// file is written last, so a folder without it is not a checkpoint. Ranks need not share a file system: each
// shard only has to be visible to one of them.
namespace lathe {

// Where a run stands. Sample order, dropout and learning rates are functions of it.
struct RunState {
  int64_t step = 0;
  int64_t samples = 0;
  int64_t skipped = 0;     // steps that made no update
  int64_t diverging = 0;   // the last steps, in a row, that no lower loss scale would have saved
  double loss = 0;         // of the last step
  bool validated = false;  // at this step
};

// What decides the rounding. The same choices give the same bits.
struct PlanChoices {
  int64_t max_tokens = 0;
  Recompute recompute = Recompute::none;
  int64_t zero = 0;
  std::string dtype;
};

struct SavedParameter {
  std::string name;
  int64_t rows = 0, cols = 0;
  int64_t shard_size = 0;  // shard s holds this many elements from s * shard_size on, or as many as are left
};

struct Checkpoint {
  RunState state;
  OptimizerState optimizer;
  PlanChoices plan;
  Settings settings;
  std::vector<SavedParameter> parameters;
  std::vector<std::string> checksums;  // by shard

  // Not in checkpoint.json.
  Path folder;
  bool ends_run = false;     // the result has been saved and scored since
  std::vector<int> readers;  // a rank that sees each shard
};

// Whether this rank sees any checkpoint in a run's folder.
bool has_checkpoint(const Path& out);
void remove_checkpoints(const Path& out);
void mark_end_of_run(const Path& out, int64_t step);

// Every rank makes the calls below.

// The newest checkpoint that is whole, with a warning for each newer one. Nothing if there are none. Throws
// InputError if all are damaged.
std::optional<Checkpoint> find_checkpoint(const Path& out, Ranks& ranks);

// Fills in the rest of `checkpoint` from the store and the optimizer, writes it, and only then removes all
// but the newest `keep`.
void save_checkpoint(const Path& out, Checkpoint checkpoint, const ParameterStore& store,
                     const Optimizer& optimizer, Ranks& ranks, int64_t keep);

}  // namespace lathe
