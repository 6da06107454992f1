#pragma once

#include <optional>

#include "core/progress.h"
#include "graph/flops.h"
#include "train/checkpoint/resume.h"
#include "train/log/run_log.h"
#include "train/loop.h"

namespace lathe {

// What finetune and pretrain put around the training loop: validation, the log and checkpoints. All ranks go
// through it together.
class TrainingRun {
 public:
  struct Parts {
    Session& session;
    const BatchSource& source;
    const TrainingData& data;
    const Schedule& schedule;
    const RunOptions& options;
    const Settings& settings;
    bool replaces_base;  // --out is the folder of the model that the run starts from
  };

  TrainingRun(const Parts& parts, TrainPlan plan);

  // `save` writes the result, on the first rank.
  RunResult run(const ResumePoint& resume, const SaveResult& save);

 private:
  // Each of these returns false if the run was told to stop.
  bool advance();
  bool before_step();
  bool score(const std::vector<Example>& examples, const char* key, const char* title,
             std::optional<double>& loss);

  void after_step(const StepReport& report, Progress& progress);
  bool is_validation_due() const;
  bool wants_to_stop() const;
  bool stop_between_micro_batches();
  void checkpoint();
  void check_divergence(const StepResult& done);

  Parts p_;
  const DeviceContext& device_;
  ParameterStore& store_;
  Ranks& ranks_;
  const Flops flops_;
  const PlanChoices choices_;
  Trainer trainer_;
  std::optional<RunLog> log_;  // on the first rank
  const Stopwatch clock_;
  RunState state_;
  RunResult result_;
  int64_t first_step_ = 0;
  std::optional<int64_t> saved_step_;
  std::optional<Ticket> vote_;
  bool voted_to_stop_ = false;
};

}  // namespace lathe
