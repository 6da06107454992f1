#include "train/training_run.h"

#include <cmath>

#include "core/error.h"
#include "core/json.h"
#include "train/checkpoint/shards.h"

namespace lathe {
namespace {

constexpr int64_t kMaxSkippedInARow = 5;

bool is_due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

}  // namespace

TrainingRun::TrainingRun(const Parts& parts, TrainPlan plan)
    : p_(parts),
      device_(parts.session.device()),
      store_(parts.session.store()),
      ranks_(*device_.ranks),
      flops_(flops_of(plan.program.graph)),
      choices_{plan.program.options.capacity.tokens, plan.program.options.recompute,
               plan.program.options.sharding.stage, std::string(name_of(device_.compute_dtype))},
      trainer_(parts.session, std::move(plan), parts.options.train) {}

RunResult TrainingRun::run(const ResumePoint& resume, const SaveResult& save) {
  state_.loss = NAN;
  if (resume.checkpoint) {
    load_shards(*resume.checkpoint, store_, resume.loads_optimizer ? &trainer_.optimizer() : nullptr, ranks_);
    if (resume.loads_optimizer)
      trainer_.optimizer().restore(resume.checkpoint->optimizer,
                                   resume.checkpoint->plan.dtype == choices_.dtype);
    state_ = resume.checkpoint->state;
    note(fmt::format("resuming after step {} from {}", state_.step, resume.checkpoint->folder.string()));
    if (resume.is_own) saved_step_ = state_.step;
  }
  first_step_ = state_.step;
  if (ranks_.rank() == 0) {
    log_.emplace(p_.options.out, p_.options.tensorboard,
                 resume.is_own ? LogPosition{state_.step, state_.validated} : LogPosition{});
  }

  // A run that keeps checkpoints ends with one, so that repeating the command does not train again.
  const bool finished = advance();
  if (!finished || ((saved_step_ || p_.options.checkpoints.every > 0) && state_.diverging == 0)) checkpoint();
  // A stopped run saves its weights too, unless they are untrained or would replace the base that resuming
  // needs.
  if (finished || (state_.step > 0 && !p_.replaces_base))
    store_.on_first_rank([&] { save(store_, p_.options.out); });
  if (finished && state_.diverging > 0) {
    fail(
        "the last step was not finite. The weights from before it are saved, but may have diverged: check "
        "metrics.jsonl.");
  }
  result_.validation_loss.reset();
  result_.stopped_early = !finished ||
                          !score(p_.data.validation, "val_loss", "validation", result_.validation_loss) ||
                          !score(p_.data.test, "test_loss", "test", result_.test_loss);
  if (result_.stopped_early) checkpoint();
  if (log_) log_->draw_curve();
  if (log_ && !result_.stopped_early && saved_step_ == state_.step)
    mark_end_of_run(p_.options.out, state_.step);
  result_.steps = state_.step;
  result_.loss = state_.loss;
  return result_;
}

bool TrainingRun::advance() {
  if (state_.step >= p_.schedule.steps()) return true;
  Progress progress("train", p_.schedule.steps(), state_.step);
  return run_steps(
      trainer_, p_.source, state_.step + 1, p_.schedule.steps(),
      {.learning_rate = [&](int64_t step) { return p_.schedule.learning_rate(step, state_.skipped); },
       .before_step = [&](int64_t) { return before_step(); },
       .stop = [&] { return stop_between_micro_batches(); },
       .after_step = [&](const StepReport& report) { after_step(report, progress); }});
}

bool TrainingRun::before_step() {
  const RunOptions& options = p_.options;
  if (is_validation_due()) {
    if (!score(p_.data.validation, "val_loss", "validation", result_.validation_loss)) return false;
    state_.validated = true;
  }
  const bool has_moved = state_.step > first_step_;
  // A diverging run must not push the checkpoints from before it out.
  if (has_moved && is_due(state_.step, options.checkpoints.every) && state_.diverging == 0) checkpoint();
  const bool is_time = is_due(state_.step, options.stop_after) ||
                       (options.stop_minutes > 0 && clock_.seconds() > 60 * options.stop_minutes);
  return !ranks_.any(wants_to_stop() || (has_moved && is_time));
}

bool TrainingRun::is_validation_due() const {
  return !state_.validated && (state_.step == 0 || is_due(state_.step, p_.options.train.validate_every));
}

bool TrainingRun::wants_to_stop() const { return p_.options.should_stop && p_.options.should_stop(); }

// Many ranks act on the vote of the micro-batch before, so that no rank has to wait for the others.
bool TrainingRun::stop_between_micro_batches() {
  if (ranks_.size() == 1) return wants_to_stop();
  if (vote_) ranks_.wait(*vote_);
  if (voted_to_stop_) return true;
  vote_ = ranks_.start([this, mine = wants_to_stop()] { voted_to_stop_ = ranks_.any(mine); });
  return false;
}

void TrainingRun::after_step(const StepReport& report, Progress& progress) {
  const StepResult& done = report.result;
  const int64_t step = report.step, tokens = report.counts.tokens;
  const double flops = flops_.per_token * static_cast<double>(tokens) +
                       flops_.per_squared_length * report.counts.squared_lengths;
  const double seconds = report.seconds, speed = static_cast<double>(tokens) / seconds;
  const double flops_on_each = flops / seconds / ranks_.size();
  state_ = {step, p_.schedule.first_sample(step + 1), state_.skipped + !std::isfinite(done.gradient_norm),
            state_.diverging, done.loss};

  Json row{{"step", step},
           {"loss", done.loss},
           {"grad_norm", done.gradient_norm},
           {"lr", report.learning_rate},
           {"tokens", tokens},
           {"trained_tokens", report.counts.trained_tokens},
           {"seconds", seconds},
           {"weight_refreshes", done.weight_refreshes},
           {"tokens_per_s", speed},
           {"tflops", flops_on_each / 1e12},
           {"skipped_steps", state_.skipped}};
  std::string line = fmt::format("step {}/{}  loss {:.4f}  norm {:.2f}  {} tokens/s  {:.3g} TFLOP/s", step,
                                 p_.schedule.steps(), done.loss, done.gradient_norm,
                                 format_count(std::llround(speed)), flops_on_each / 1e12);
  if (const double peak = device_.backend->peak_flops(device_.compute_dtype); peak > 0)
    line += fmt::format("  {:.0f}% of peak", 100 * flops_on_each / peak);
  line += fmt::format("  skipped {}", state_.skipped);
  if (device_.compute_dtype == DType::f16) {
    row["loss_scale"] = done.loss_scale;
    line += fmt::format("  scale {:g}", done.loss_scale);
  }
  if (log_) log_->write(row);
  const int64_t every = p_.options.log_every;
  if (every == 0 || is_due(step, every) || step == p_.schedule.steps())
    progress.update(step, line, every > 0);
  check_divergence(done);
}

void TrainingRun::check_divergence(const StepResult& done) {
  const bool diverged =
      !std::isfinite(done.loss) || (!std::isfinite(done.gradient_norm) && !done.could_lower_scale);
  state_.diverging = diverged ? state_.diverging + 1 : 0;
  if (!diverged) return;
  warn(fmt::format("step {} was skipped: its loss is {} and its gradient norm {}", state_.step, done.loss,
                   done.gradient_norm));
  if (state_.diverging < kMaxSkippedInARow) return;
  if (log_) log_->draw_curve();
  fail("training diverged at step {}, and no weights were saved. Lower --lr, or try --dtype f32.",
       state_.step - state_.diverging + 1);
}

bool TrainingRun::score(const std::vector<Example>& examples, const char* key, const char* title,
                        std::optional<double>& loss) {
  if (examples.empty()) return true;
  loss = trainer_.evaluate(examples, [&] { return stop_between_micro_batches(); });
  if (!loss) return false;
  if (log_) log_->write({{"step", state_.step}, {key, *loss}});
  note(fmt::format("step {}: {} loss {:.4f}", state_.step, title, *loss));
  return true;
}

void TrainingRun::checkpoint() {
  if (saved_step_ == state_.step) return;
  save_checkpoint(p_.options.out, {.state = state_, .plan = choices_, .settings = p_.settings}, store_,
                  trainer_.optimizer(), ranks_, p_.options.checkpoints.keep);
  saved_step_ = state_.step;
  // Not when a signal's grace time is running.
  if (log_ && !wants_to_stop()) log_->draw_curve();
}

}  // namespace lathe
