#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "core/options/settings.h"
#include "data/examples/example_store.h"
#include "data/examples/packing.h"
#include "models/model.h"
#include "models/saved_tensors.h"
#include "train/objectives/setup.h"
#include "train/plan.h"
#include "train/schedule.h"
#include "train/trainer.h"

// What all jobs share: planning, resuming, the log and the output folder.
namespace lathe {

struct CheckpointOptions {
  int64_t every = 0;              // steps; a run that is stopped saves one in any case
  std::optional<double> minutes;  // 0 is never; default: ten, or more if saving is slow
  int64_t keep = 2;
  Path load;                     // a run's folder or one checkpoint to go on from; see find_resume_point()
  bool weights_only = false;     // take only the weights from `load`, and start at step 0
  bool fresh_optimizer = false;  // take its weights and its step, but not its moments
  bool allow_changes = false;    // resume although the schedule's or the optimizer's settings differ
  // A setting whose change only causes a warning. With --overwrite it starts a new run, as any other does.
  std::string mendable;

  bool are_asked_for() const { return every > 0 || minutes.value_or(0) > 0; }
};

struct RunOptions {
  TrainOptions train;
  Path out;
  bool overwrite = false;
  bool dry_run = false;
  CheckpointOptions checkpoints;
  int64_t stop_after = 0;   // stop at the next step that is a multiple of this
  double stop_minutes = 0;  // or after this long
  int64_t log_every = 0;    // steps between lines of the log; default: by the clock
  Path tensorboard;         // default: OUT
  // Asked between micro-batches. If it says yes on any rank, the run saves what it has and ends.
  std::function<bool()> should_stop;
  int64_t patience = 0;  // validations in a row without a new best that end the run; 0 is no limit
  int64_t started = 0;   // Unix seconds, from start_time(); checkpoints keep it
  Path first_adapter;    // the adapter that the run goes on from, which a worse one must not replace
};

// A score besides the validation loss. It decides the best step, and the loss breaks ties.
struct ValidationMetric {
  std::string name;  // logged as val_NAME
  bool higher_is_better = true;
  // Every rank calls it, and must get the same answer. Nothing if it was told to stop. If it is empty, the
  // objective's validation reports a metric of this name.
  std::function<std::optional<double>(Session& session, const CompileOptions& training,
                                      const StopSignal& stop)>
      score;
  PlanBeside plan;           // what score() will run; may be empty
  std::string variant = {};  // differs if options make scores incomparable; empty with the defaults
};

struct TrainingData {
  int64_t size = 0;
  std::function<Example(const SampleIndex&)> at;
  int64_t longest = 0;  // rows, over training and validation
  std::vector<Example> validation;
  std::vector<Example> test;  // scored once, after the last step
  // Differs whenever at() would give other examples, but not when files only move. Resuming checks it.
  std::string identity;
  bool is_uneven = false;  // in length, so each rank looks at all of a step's examples to take a fair share
  std::optional<ValidationMetric> metric;  // scored after each validation loss
  // In place of cross-entropy. It brings the examples, so `at` and `validation` are not used.
  std::optional<ObjectiveSetup> objective;

  bool validates() const { return objective ? !objective->validation_identity.empty() : !validation.empty(); }
  std::string validation_identity() const;
};

struct Validation {
  int64_t step = 0;
  double loss = 0;
  std::optional<double> metric;
};

struct RunResult {
  std::string report;  // of a dry run
  int64_t steps = 0;
  bool stopped_early = false;
  double loss = 0;  // of the last step
  std::optional<double> validation_loss, test_loss;
  std::string metric_name;
  std::optional<double> validation_metric;
  std::optional<Validation> best;  // the step that OUT/best holds
  int64_t first_step = 0;          // that it resumed after
  bool out_of_patience = false;
  bool got_worse = false;
  std::optional<double> reward;  // of the last step, if this process took one that had rewards
  Path saved_to;                 // empty if no weights were saved
};

// Writes the trained adapter or model into a folder that exists.
using SaveResult = std::function<void(const ParameterReader& read, const Path& folder)>;

// A hash of their tokens, and of which are trained.
template <class Examples>
std::string identity_of(const Examples& examples) {
  uint64_t hash = 0;
  for (const Example& example : examples) hash = add_to_hash(hash, example);
  return std::to_string(hash);
}

// Refuses an --out that already holds results, and no checkpoint. Call it before any slow work.
void check_output(const RunOptions& options, bool adapter);

// Refuses a teacher or a draft model that the run's result, best step or checkpoints would replace.
void check_input_model(const Path& model, const Path& out);

// When the run that `options` would resume began, or else now. It is the same on all ranks.
int64_t start_time(const RunOptions& options, Ranks& ranks);

// Plans, trains or resumes, writes the log and checkpoints, and calls `save`. `data_summary` leads the log or
// the dry run's report. `method` adds to the settings that a resumed run must keep.
RunResult train(DeviceContext& device, const Model& model, const TrainingData& data,
                const RunOptions& options, const std::string& data_summary, const SaveResult& save,
                const Settings& method = {});

}  // namespace lathe
