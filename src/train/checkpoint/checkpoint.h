#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/os/files.h"
#include "dist/mesh.h"
#include "formats/checkpoint_shards.h"
#include "train/checkpoint/run_folder.h"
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
  // The training loss of the first step, and a moving average. Older checkpoints lack them.
  std::optional<double> first_loss, recent_loss;
};

// What decides the rounding. The same choices give the same bits.
struct PlanChoices {
  int64_t max_tokens = 0;
  Recompute recompute = Recompute::none;
  int64_t zero = 0;
  std::string dtype;
  int64_t cache_budget = 0;  // of a run that samples: it decides which samples are decoded together
  Parallelism parallelism = {};
};

struct Checkpoint : ShardList {
  RunState state;
  OptimizerState optimizer;
  PlanChoices plan;
  Settings settings;
  int64_t started = 0;                // Unix seconds; 0 in older checkpoints
  std::optional<std::string> origin;  // origin_of() the command that saved it; older checkpoints lack it

  // Not in checkpoint.json.
  Path folder;
  bool ends_run = false;     // the result has been saved and scored since
  std::vector<int> readers;  // a rank that sees each shard
};

void mark_end_of_run(const Path& out, int64_t step);

// Every rank makes the calls below.

// The newest checkpoint that is whole, with a warning for each newer one. Nothing if there are none. Throws
// InputError if all are damaged. `out` may also be one checkpoint.
std::optional<Checkpoint> find_checkpoint(const Path& out, Ranks& ranks);

// Fills in the rest of `checkpoint` from the store and the optimizer, writes it, and only then removes all
// but the newest `keep`. It and `add_files`, which follows the shards, return what went wrong, or nothing.
std::string save_checkpoint(const Path& out, Checkpoint checkpoint, const ParameterStore& store,
                            const Optimizer& optimizer, const Mesh& mesh, int64_t keep,
                            const std::function<std::string(const Path& folder)>& add_files = {});

}  // namespace lathe
