#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"
#include "core/progress.h"
#include "core/random.h"
#include "train/fields.h"

namespace lathe {
namespace {

double half_cosine(double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; }

// From 1 down to 0.
double share_left(FinalDecay decay, double progress) {
  switch (decay) {
    case FinalDecay::exponential: return 2 * std::pow(0.5, progress) - 1;
    case FinalDecay::cosine: return half_cosine(progress);
    case FinalDecay::minus_sqrt: return 1 - std::sqrt(progress);
    case FinalDecay::linear: break;
  }
  return 1 - progress;
}

}  // namespace

Schedule::Schedule(const TrainOptions& options, int64_t examples) : options_(options), examples_(examples) {
  const TrainOptions& o = options_;
  Fields fields;
  add_train_fields(fields, options_);
  fields.refuse_several_units();
  if (o.min_learning_rate > o.learning_rate.value()) fail_input("--min-lr is above --lr. Lower it.");
  lay_out_stages();
  find_length();
  const double run = batches_in(samples_after(steps_));
  horizon_ = batches_of(o.decay_steps, o.decay_samples, o.samples ? batches_in(*o.samples) : run);
  warmup_ = batches_of(o.warmup, o.warmup_samples,
                       o.warmup_fraction ? *o.warmup_fraction * horizon_
                                         : batches_in(samples_after(o.megatron_schedule ? 0 : steps_ / 20)));
  final_decay_ =
      o.wsd_steps ? static_cast<double>(*o.wsd_steps) : batches_of({}, o.wsd_samples, horizon_ / 10);
  if (warmup_ > run) {
    warn(fmt::format("--warmup {:g} is longer than the run, so the learning rate never reaches --lr",
                     warmup_));
  } else if (warmup_ > horizon_) {
    fail_input("the warm-up ends after the decay's horizon, which includes it. Raise --decay-steps.");
  }
}

void Schedule::lay_out_stages() {
  Stage stage{0, 0, options_.batch};
  if (options_.batch_ramp) {
    const auto [start, increment, samples] = *options_.batch_ramp;
    if (start > options_.batch || (options_.batch - start) % increment != 0) {
      fail_input("--batch-ramp: increments of {} do not lead from {} to --batch {}. Change one of them.",
                 increment, start, options_.batch);
    }
    const int64_t increments = (options_.batch - start) / increment;
    for (int64_t taken = 0; taken < increments; ++taken) {
      // In two parts, because samples * increments may not fit.
      const int64_t end =
          samples / increments * (taken + 1) + ceil_div(samples % increments * (taken + 1), increments);
      if (stage.samples_before >= end) continue;
      const int64_t batch = start + taken * increment, steps = ceil_div(end - stage.samples_before, batch);
      stages_.push_back({stage.steps_before, stage.samples_before, batch});
      stage.steps_before += steps;
      stage.samples_before += steps * batch;
    }
  }
  stages_.push_back(stage);
}

void Schedule::find_length() {
  const TrainOptions& o = options_;
  samples_ = o.steps ? samples_after(*o.steps)
                     : o.samples.value_or(std::max<int64_t>(
                           std::llround(o.epochs.value_or(1) * static_cast<double>(examples_)), 1));
  const Stage& last = *std::find_if(stages_.rbegin(), stages_.rend(),
                                    [&](const Stage& stage) { return stage.samples_before <= samples_; });
  steps_ = last.steps_before + ceil_div(samples_ - last.samples_before, last.batch);
  if (o.megatron_schedule && steps_ > 1 && samples_after(steps_) > samples_)
    samples_ = samples_after(--steps_);
}

int64_t Schedule::samples_after(int64_t steps) const {
  const Stage& stage = *std::find_if(stages_.rbegin(), stages_.rend() - 1,
                                     [&](const Stage& each) { return each.steps_before <= steps; });
  return stage.samples_before + (steps - stage.steps_before) * stage.batch;
}

double Schedule::batches_in(int64_t samples) const {
  return static_cast<double>(samples) / static_cast<double>(options_.batch);
}

double Schedule::batches_of(std::optional<int64_t> steps, std::optional<int64_t> samples,
                            double otherwise) const {
  if (steps) return batches_in(samples_after(*steps));
  return samples ? batches_in(*samples) : otherwise;
}

int64_t Schedule::first_sample(int64_t step) const { return std::min(samples_after(step - 1), samples_); }

std::vector<SampleIndex> Schedule::examples_of(int64_t step) const {
  std::vector<SampleIndex> indices;
  for (int64_t sample = first_sample(step), end = first_sample(step + 1); sample < end; ++sample) {
    const int64_t epoch = sample / examples_, place = sample % examples_;
    indices.push_back(
        {options_.shuffle ? shuffled(place, examples_, random_bits(options_.seed, epoch)) : place, epoch,
         sample});
  }
  return indices;
}

double Schedule::learning_rate(int64_t step, int64_t skipped) const {
  const TrainOptions& o = options_;
  const double peak = o.learning_rate.value(), least = o.min_learning_rate;
  const double done = batches_in(samples_after(step - 1 - (o.megatron_schedule ? skipped : 0)));
  const double warmed = o.megatron_schedule ? done : batches_in(samples_after(step));
  if (warmup_ > 0 && warmed <= warmup_) return o.warmup_start + (peak - o.warmup_start) * warmed / warmup_;
  if (o.decay == Decay::constant || done <= warmup_) return peak;
  if (done > horizon_) return least;
  const double progress = (done - warmup_) / (horizon_ - warmup_);
  switch (o.decay) {
    case Decay::linear: return std::lerp(peak, least, progress);
    case Decay::inverse_square_root:
      // Megatron falls from the first sample if there is no warm-up, which is steep; Lathe from the first
      // step.
      return std::max(least, peak * std::sqrt((warmup_ > 0           ? warmup_
                                               : o.megatron_schedule ? batches_in(1)
                                                                     : 1) /
                                              done));
    case Decay::wsd:
      return std::lerp(least, peak,
                       share_left(o.wsd_decay, std::max(1 - (horizon_ - done) / final_decay_, 0.0)));
    default: return std::lerp(least, peak, half_cosine(progress));
  }
}

}  // namespace lathe
