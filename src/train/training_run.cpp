#include "train/training_run.h"

#include <cmath>

#include "core/error.h"
#include "core/json.h"
#include "train/checkpoint/shards.h"

namespace lathe {
namespace {

constexpr int64_t kMaxSkippedInARow = 5;
constexpr double kWeightOfNewLoss = 0.25;

bool is_due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

Checkpoint blank_checkpoint(const PlanChoices& plan, const TrainingRun::Parts& parts) {
  Checkpoint blank;
  blank.plan = plan;
  blank.settings = parts.settings;
  blank.started = parts.options.started;
  blank.origin = origin_of(parts.options);
  return blank;
}

Flops flops_of_replica(const Graph& own_part, const Mesh& mesh) {
  const Flops own = flops_of(own_part);
  return {.per_token = mesh.replica().sum(own.per_token),
          .per_squared_length = mesh.replica().sum(own.per_squared_length)};
}

}  // namespace

TrainingRun::TrainingRun(const Parts& parts, TrainPlan plan)
    : p_(parts),
      device_(parts.session.device()),
      store_(parts.session.store()),
      ranks_(*device_.ranks),
      flops_(flops_of_replica(plan.program.graph, device_.mesh)),
      compiled_with_(plan.program.options),
      choices_{plan.program.options.capacity.tokens,
               plan.program.options.recompute,
               plan.program.options.sharding.stage,
               std::string(name_of(device_.compute_dtype)),
               plan.cache_budget,
               device_.mesh.parallelism()},
      trainer_(parts.session, std::move(plan), parts.options.train),
      context_{parts.session,
               trainer_,
               parts.schedule,
               compiled_with_,
               [this] { return stop_between_micro_batches(); },
               choices_.cache_budget},
      saver_(parts.model, store_, trainer_.optimizer(), device_.mesh, parts.options, parts.save,
             blank_checkpoint(choices_, parts)),
      best_(parts.options.out, parts.data, parts.model.adapter != AdapterKind::none, ranks_) {}

RunResult TrainingRun::run(const ResumePoint& resume) {
  restore(resume);
  context_.first_step = state_.step;
  try {
    objective_ = p_.data.objective ? p_.data.objective->start(context_) : cross_entropy();
    const bool has_trained = advance();
    result_.stopped_early = !has_trained || (state_.diverging == 0 && (!validate() || !test()));
  } catch (const SharedFailure& failure) {
    save_progress();
    if (failure.cause) std::rethrow_exception(failure.cause);
    throw;
  } catch (const std::exception&) {
    // Other ranks may not have failed, and cannot be asked to save.
    if (ranks_.size() == 1 && !is_within_step_) save_progress();
    throw;
  }
  result_.steps = state_.step;
  result_.loss = state_.loss;
  result_.best = best_.best();
  result_.stopped_early ? end_stopped() : end_finished();
  return result_;
}

RunningObjective TrainingRun::cross_entropy() {
  const TrainingData& data = p_.data;
  const auto batch_for = [this, &data](int64_t step) {
    const std::vector<SampleIndex> samples = p_.schedule.examples_of(step);
    return StepBatch{std::ssize(samples), [&data, samples](int64_t index) { return data.at(samples[index]); },
                     data.is_uneven};
  };
  return {{batch_for}, [this, &data](int64_t) {
            return trainer_.evaluate(batch_of_examples(data.validation), context_.stop);
          }};
}

void TrainingRun::save_progress() {
  if (state_.step > result_.first_step && state_.diverging == 0 &&
      saver_.save_checkpoint(state_, /*is_ending=*/true).empty())
    note(fmt::format("saved a checkpoint after step {}", state_.step));
}

void TrainingRun::restore(const ResumePoint& resume) {
  state_.loss = NAN;
  if (resume.checkpoint) {
    load_shards(*resume.checkpoint, store_, resume.loads_optimizer ? &trainer_.optimizer() : nullptr,
                device_.mesh);
    if (resume.loads_optimizer)
      trainer_.optimizer().restore(resume.checkpoint->optimizer,
                                   resume.checkpoint->plan.dtype == choices_.dtype);
    state_ = resume.checkpoint->state;
    note(fmt::format("resuming after step {} from {}", state_.step, resume.checkpoint->folder.string()));
    if (resume.is_own) saver_.saved_step = state_.step;
    if (!resume.best_from.empty()) best_.inherit(resume.best_from, state_.step, ranks_);
  }
  result_.first_step = state_.step;
  if (!best_.first() || state_.step >= p_.schedule.steps() || is_out_of_patience()) state_.validated = false;
  if (ranks_.rank() == 0) {
    log_.emplace(p_.options.out, p_.options.tensorboard,
                 resume.is_own ? LogPosition{state_.step, state_.validated} : LogPosition{});
  }
}

bool TrainingRun::advance() {
  if (state_.step >= p_.schedule.steps()) return true;
  Progress progress("train", p_.schedule.steps(), state_.step);
  return run_steps(
             trainer_, objective_.source, state_.step + 1, p_.schedule.steps(),
             {.learning_rate = [&](int64_t step) { return p_.schedule.learning_rate(step, state_.skipped); },
              .before_step = [&](int64_t) { return before_step(); },
              .stop = context_.stop,
              .before_update = [&] { is_within_step_ = true; },
              .after_step = [&](const StepReport& report) { after_step(report, progress); }}) ||
         result_.out_of_patience;
}

bool TrainingRun::before_step() {
  const RunOptions& options = p_.options;
  if (is_validation_due()) {
    if (!validate()) return false;
    result_.out_of_patience = is_out_of_patience();
    if (result_.out_of_patience) return false;
  }
  const bool has_moved = state_.step > result_.first_step;
  const bool is_time = is_due(state_.step, options.stop_after) ||
                       (options.stop_minutes > 0 && clock_.seconds() > 60 * options.stop_minutes);
  const auto done = static_cast<double>(state_.step - result_.first_step);
  const bool is_save_due =
      has_moved && saver_.is_due(done / static_cast<double>(p_.schedule.steps() - result_.first_step));
  // One vote settles both, as the ranks' clocks differ.
  constexpr double kGoOn = 0, kSave = 1, kStop = 2;
  const double vote = ranks_.max(wants_to_stop() || (has_moved && is_time) ? kStop
                                 : is_save_due                             ? kSave
                                                                           : kGoOn);
  if (vote == kStop) return false;
  // A diverging run must not push the checkpoints from before it out.
  if (has_moved && state_.diverging == 0 && (vote == kSave || is_due(state_.step, options.checkpoints.every)))
    checkpoint_and_go_on();
  return true;
}

bool TrainingRun::is_validation_due() const {
  return p_.data.validates() && !state_.validated &&
         (!best_.first() || state_.step == 0 || is_due(state_.step, p_.options.train.validate_every));
}

bool TrainingRun::is_out_of_patience() const {
  const int64_t every = p_.options.train.validate_every, patience = p_.options.patience;
  return patience > 0 && best_.best() && state_.step / every - best_.best()->step / every >= patience;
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
  is_within_step_ = false;
  state_.step = step;
  state_.samples = p_.schedule.first_sample(step + 1);
  state_.skipped += !std::isfinite(done.gradient_norm);
  state_.loss = done.loss;
  for (const auto& [name, value] : done.metrics) {
    if (name == "reward") result_.reward = value;
  }
  state_.validated = false;
  // Other objectives may start at zero or below, so a rise in their loss says little.
  if (std::isfinite(done.loss) && !p_.data.objective) {
    state_.first_loss = state_.first_loss.value_or(done.loss);
    state_.recent_loss = std::lerp(state_.recent_loss.value_or(done.loss), done.loss, kWeightOfNewLoss);
  }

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
  std::string line =
      fmt::format("step {}/{}  {}{}loss {:.4f}  norm {:.2f}  {} tokens/s  {:.3g} TFLOP/s", step,
                  p_.schedule.steps(), done.headline, done.headline.empty() ? "" : "  ", done.loss,
                  done.gradient_norm, format_count(std::llround(speed)), flops_on_each / 1e12);
  for (const auto& [name, value] : done.metrics) row[name] = value;
  if (done.balance_loss) {
    row["balance_loss"] = *done.balance_loss;
    line += fmt::format("  balance {:.3f}", *done.balance_loss);
  }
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
  draw_curve();
  const std::string best =
      best_.best()
          ? fmt::format(" {} holds step {}.", best_folder(p_.options.out).string(), best_.best()->step)
          : "";
  fail("training diverged at step {}, and no result was saved.{} Lower --lr, or try --dtype f32.",
       state_.step - state_.diverging + 1, best);
}

void TrainingRun::checkpoint_and_go_on() {
  if (const std::string fault = saver_.save_checkpoint(state_, /*is_ending=*/false); !fault.empty())
    return warn(fault + " The run goes on, and will try again.");
  // Not when a signal's grace time is running.
  if (!wants_to_stop()) draw_curve();
}

void TrainingRun::draw_curve() {
  if (log_) log_->draw_curve(best_.best() ? std::optional(best_.best()->step) : std::nullopt);
}

}  // namespace lathe
