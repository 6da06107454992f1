#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <string>

#include "lathe/error.h"
#include "train/plan.h"
#include "train/schedule.h"
#include "train/trainer.h"

// How an objective other than cross-entropy joins a run.
namespace lathe {

// What it may use while the run lasts.
struct RunContext {
  Session& session;
  Trainer& trainer;
  const Schedule& schedule;
  const CompileOptions& training;  // what the plan chose
  StopSignal stop;                 // every rank must ask it equally often
  int64_t cache_budget = 0;        // that the plan gave ObjectiveSetup::beside
  int64_t first_step = 0;          // that the run resumes after
};

struct RunningObjective {
  BatchSource source;
  // After `step` steps. Every rank calls it. Nothing if it was told to stop.
  std::function<std::optional<Outcome>(int64_t step)> validate;
};

struct ObjectiveSetup {
  ObjectiveNeeds needs;
  bool needs_reference = false;  // for Trainer::log_probs() with Weights::reference
  PlanBeside beside;             // a program that it runs between steps; may be empty
  // A hash of the held-out rows, and of what else makes validations incomparable. Empty if there are none.
  std::string validation_identity;
  // Called once on every rank, after a checkpoint has been restored. The context outlives the result.
  std::function<RunningObjective(const RunContext& context)> start;
};

// All ranks throw it together, before a step has changed the weights. The run saves a checkpoint, and then
// throws `cause` if there is one, or else this.
struct SharedFailure : Error {
  SharedFailure(const std::string& message, std::exception_ptr thrown = {})
      : Error(message), cause(std::move(thrown)) {}

  std::exception_ptr cause;
};

// Runs `work`, which must not call on other ranks. If it throws on any rank, all throw SharedFailure.
void run_or_fail_together(Ranks& ranks, const std::function<void()>& work);

}  // namespace lathe
