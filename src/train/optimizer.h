#pragma once

#include "ops/parameters/adamw.h"
#include "runtime/parameters/shared_gradients.h"
#include "runtime/pipeline/tied_gradients.h"
#include "runtime/session.h"
#include "train/options.h"

namespace lathe {

// What the optimizer remembers besides its moments.
struct OptimizerState {
  int64_t updates = 0;
  double loss_scale = 1;
  int64_t good_steps = 0;  // since the last overflow
  int64_t overflows = 0;   // since the scale last doubled
};

// AdamW on the store's master weights, with clipping, and with loss scaling in fp16. A step whose gradient is
// not finite, on any rank, changes nothing.
class Optimizer {
 public:
  Optimizer(Session& session, const TrainOptions& options);

  // What the loss is to be multiplied by before the backward pass.
  float loss_scale() const { return static_cast<float>(state_.loss_scale); }
  // Whether a gradient that is not finite may just mean that the loss scale is too high.
  bool can_lower_scale() const { return is_dynamic_ && state_.loss_scale > scaling_.least; }

  // Uses up the accumulated gradients. Does not wait for the device.
  void launch(double learning_rate);
  // Waits, and returns the norm before clipping.
  double finish();

  // Laid out like the store's trained().
  Tensor mean() const { return Tensor::dense(mean_.get(), 1, store_.trained().cols); }
  Tensor variance() const { return Tensor::dense(variance_.get(), 1, store_.trained().cols); }
  const OptimizerState& state() const { return state_; }
  // The loss scale is restored only if it is dynamic and the compute dtype is the same.
  void restore(const OptimizerState& state, bool same_compute_dtype);

 private:
  void sum_squares(const Tensor& total);
  void adapt_scale(bool overflowed);

  DeviceContext& device_;
  ParameterStore& store_;
  SharedGradients shared_;
  TiedGradients tied_;
  AdamWOp op_;
  Backend::Memory mean_, variance_, square_sum_, workspace_;
  const LossScaling scaling_;
  const bool is_dynamic_;
  OptimizerState state_;
};

}  // namespace lathe
