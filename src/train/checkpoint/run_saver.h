#pragma once

#include <optional>
#include <string>

#include "core/progress.h"
#include "train/checkpoint/best_step.h"
#include "train/checkpoint/checkpoint.h"
#include "train/checkpoint/save_timer.h"

namespace lathe {

// Writes a run's checkpoints, best step and result, and tries again when that fails. Every rank makes the
// same calls. Each returns what went wrong, or nothing.
class RunSaver {
 public:
  // `blank` has what all of the run's checkpoints share.
  RunSaver(const Model& model, ParameterStore& store, const Optimizer& optimizer, const Mesh& mesh,
           const RunOptions& options, const SaveResult& save, Checkpoint blank);

  // The step of the newest checkpoint in --out.
  std::optional<int64_t> saved_step;

  // By this rank's clock, or because the last attempt failed. `share_done` is of the steps of this process.
  bool is_due(double share_done);

  // One attempt, unless the run `is_ending`.
  std::string save_checkpoint(const RunState& state, bool is_ending);
  std::string save_best(const BestStep& best, const Validation& found);
  std::string save_result(const Path& folder);

 private:
  using Writer = std::function<void(const Path& folder)>;

  // Calls `place` on the first rank, with a function that writes the weights.
  std::string write_weights(const std::function<void(const Writer&)>& place);
  std::string write_checkpoint(const RunState& state);
  std::string keep_trying(const char* what, double seconds, const std::function<std::string()>& attempt);
  double estimate_cost() const;
  void note_longer_interval(double before) const;
  double seconds_worth_waiting() const;

  const Model& model_;
  ParameterStore& store_;
  const Optimizer& optimizer_;
  const Mesh& mesh_;
  Ranks& ranks_;
  const RunOptions& options_;
  const SaveResult& save_;
  const Checkpoint blank_;
  const Stopwatch clock_;
  SaveTimer timer_;
};

}  // namespace lathe
