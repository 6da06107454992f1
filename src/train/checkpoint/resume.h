#pragma once

#include <optional>

#include "train/checkpoint/checkpoint.h"
#include "train/run.h"

// Whether a command continues an earlier run.
namespace lathe {

// The options that resuming or the ranks check, and hashes of the model and the training data.
Settings settings_of(const Model& model, const TrainingData& data, RunOptions options);

// Throws InputError if the ranks were given different settings.
void require_agreement(Settings settings, const TrainingData& data, const DeviceContext& device);

// A hash of where --resume-from lies, seen from --out. Empty without that flag.
std::string origin_of(const RunOptions& options);

struct ResumePoint {
  std::optional<Checkpoint> checkpoint;  // with the state to go on from
  bool loads_optimizer = true;
  bool is_own = false;    // it is one of OUT/checkpoints
  bool branches = false;  // and what --out holds of later steps is not this run's
  Path best_from = {};    // another run's folder, whose first and best validations this one takes up
};

// OUT's newest checkpoint comes before --resume-from, unless that lies in OUT and this command has not gone
// on from it yet. Throws InputError if --out holds another run, which may not be replaced, or if changed
// settings leave none of the run's `steps` to take.
ResumePoint find_resume_point(const RunOptions& options, const Settings& settings, const Graph& graph,
                              int64_t steps, Ranks& ranks);

}  // namespace lathe
