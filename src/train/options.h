#pragma once

#include <cstdint>
#include <optional>

#include "graph/program.h"

namespace lathe {

// wsd is warmup-stable-decay: it stays at the peak until its decay phase, whose curve is a FinalDecay.
enum class Decay : uint8_t { cosine, linear, constant, inverse_square_root, wsd };
enum class FinalDecay : uint8_t { exponential, linear, cosine, minus_sqrt };

// The batch grows from `start` by `increment` at even intervals, and is whole after `samples`.
struct BatchRamp {
  int64_t start = 0, increment = 0, samples = 0;
};

// In fp16, which flushes small gradients to zero, the loss is multiplied by a scale before the backward pass.
struct LossScaling {
  double initial = 65536, least = 1;
  int64_t window = 1000;   // good steps in a row that double it
  int64_t hysteresis = 1;  // it halves from this many overflows on, counted since it last doubled
  std::optional<double> fixed;
};

// train/fields.cpp makes an option of nearly every member.
struct TrainOptions {
  int64_t batch = 8;  // examples a step
  // In a micro-batch. Default: the fewest that reach full speed and hold the longest example.
  int64_t max_tokens = 0;
  std::optional<Recompute> recompute;  // default: the fastest that fits
  std::optional<int64_t> zero;         // the ZeRO stage on many ranks; default: the first from 1 up that fits
  int64_t cache_budget = 0;            // see SideProgram; only a resumed run sets it
  LossScaling loss_scaling;

  std::optional<int64_t> steps;
  std::optional<double> epochs;  // default: one, unless `steps` or `samples` is given
  std::optional<int64_t> samples;
  std::optional<BatchRamp> batch_ramp;
  std::optional<double> learning_rate;
  double min_learning_rate = 0;
  std::optional<int64_t> warmup;  // default: 5% of the steps
  std::optional<int64_t> warmup_samples;
  std::optional<double> warmup_fraction;  // of the decay's horizon
  double warmup_start = 0;                // the rate that it rises from
  Decay decay = Decay::cosine;
  std::optional<int64_t> decay_steps, decay_samples;  // the horizon, warm-up included; default: the run
  std::optional<int64_t> wsd_steps, wsd_samples;      // the decay phase; default: a tenth of the horizon
  FinalDecay wsd_decay = FinalDecay::exponential;
  // Megatron's rules: warm-up counts the samples already learnt from, so the first step has rate 0 and a
  // skipped step does not count; there is no warm-up by default, and no short last step.
  bool megatron_schedule = false;
  double weight_decay = 0;  // of matrices; norm weights and biases have none
  double beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8;
  double clip = 1;  // the gradient's largest norm; 0 for no clipping

  int64_t validate_every = 0;  // steps; validation always runs before the first and after the last
  bool shuffle = true;
  uint64_t seed = 0;
};

}  // namespace lathe
