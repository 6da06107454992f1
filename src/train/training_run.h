#pragma once

#include <optional>

#include "core/progress.h"
#include "graph/flops.h"
#include "train/checkpoint/resume.h"
#include "train/checkpoint/run_saver.h"
#include "train/log/run_log.h"
#include "train/loop.h"

namespace lathe {

// What every job puts around the training loop: validation, the log and checkpoints. All ranks go
// through it together.
class TrainingRun {
 public:
  struct Parts {
    const Model& model;
    Session& session;
    const TrainingData& data;
    const Schedule& schedule;
    const RunOptions& options;
    const Settings& settings;
    const SaveResult& save;
    bool replaces_base;  // --out is the folder of the model or adapter that the run starts from
  };

  TrainingRun(const Parts& parts, TrainPlan plan);

  RunResult run(const ResumePoint& resume);

 private:
  void restore(const ResumePoint& resume);
  RunningObjective cross_entropy();
  // After a failure. Every rank calls it, or the only one.
  void save_progress();

  // Each bool here is false if the run was told to stop.
  bool advance();
  bool before_step();
  // In run_validation.cpp, as is judge(), which finds whether the run got worse.
  bool validate();
  bool test();
  void judge();

  void after_step(const StepReport& report, Progress& progress);
  bool is_validation_due() const;
  bool is_out_of_patience() const;
  bool wants_to_stop() const;
  bool stop_between_micro_batches();
  void check_divergence(const StepResult& done);
  void checkpoint_and_go_on();
  void draw_curve();

  // In end_of_run.cpp.
  void end_stopped();
  void end_finished();

  Parts p_;
  const DeviceContext& device_;
  ParameterStore& store_;
  Ranks& ranks_;
  const Flops flops_;
  const CompileOptions compiled_with_;
  const PlanChoices choices_;
  Trainer trainer_;
  RunContext context_;
  RunningObjective objective_;
  RunSaver saver_;
  BestStep best_;
  std::optional<RunLog> log_;  // on the first rank
  const Stopwatch clock_;
  RunState state_;
  RunResult result_;
  std::optional<Validation> latest_;
  bool is_within_step_ = false;  // so that the weights may be half updated
  std::optional<Ticket> vote_;
  bool voted_to_stop_ = false;
};

}  // namespace lathe
