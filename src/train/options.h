#pragma once

#include <cstdint>
#include <optional>

#include "graph/program.h"

namespace lathe {

enum class Decay : uint8_t { cosine, linear, constant };

// In fp16, which flushes small gradients to zero, the loss is multiplied by a scale before the backward pass.
struct LossScaling {
  double initial = 65536, least = 1;
  int64_t window = 1000;   // good steps in a row that double it
  int64_t hysteresis = 1;  // it halves from this many overflows on, counted since it last doubled
  std::optional<double> fixed;
};

struct TrainOptions {
  int64_t batch = 8;  // examples a step
  int64_t max_tokens =
      0;  // in a micro-batch; default: the fewest that reach full speed and hold the longest example
  std::optional<Recompute> recompute;  // default: the fastest that fits
  std::optional<int64_t> zero;         // the ZeRO stage on many ranks; default: the first from 1 up that fits
  LossScaling loss_scaling;

  std::optional<int64_t> steps;
  std::optional<double> epochs;  // default: one, unless `steps` is given
  std::optional<double> learning_rate;
  double min_learning_rate = 0;
  std::optional<int64_t> warmup;  // default: 5% of the steps
  Decay decay = Decay::cosine;
  double weight_decay = 0;  // of matrices; gains and biases have none
  double beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8;
  double clip = 1;  // the gradient's largest norm; 0 for no clipping

  int64_t validate_every = 0;  // steps; validation always runs before the first and after the last
  bool shuffle = true;
  uint64_t seed = 0;
};

}  // namespace lathe
