#include "train/optimizer.h"

#include <cmath>

#include "core/os/prefault.h"
#include "ops/parameters/sum.h"

namespace lathe {

Optimizer::Optimizer(Session& session, const TrainOptions& options)
    : device_(session.device()),
      store_(session.store()),
      shared_(device_, store_),
      tied_(session),
      op_{.beta1 = static_cast<float>(options.beta1),
          .beta2 = static_cast<float>(options.beta2),
          .epsilon = static_cast<float>(options.epsilon),
          .weight_decay = static_cast<float>(options.weight_decay),
          .max_norm = static_cast<float>(options.clip),
          .decayed = store_.matrix_elements()},
      scaling_(options.loss_scaling),
      is_dynamic_(device_.compute_dtype == DType::f16 && !scaling_.fixed) {
  if (device_.compute_dtype == DType::f16) state_.loss_scale = scaling_.fixed.value_or(scaling_.initial);
  Backend& backend = *device_.backend;
  const Tensor gradients = store_.gradients();
  for (Backend::Memory* moment : {&mean_, &variance_}) {
    *moment = backend.allocate(gradients.size() * 4);
    if (backend.is_host()) prefault_in_background(*moment, gradients.size() * 4);
  }
  square_sum_ = backend.allocate(4);
  workspace_ = backend.allocate(backend.workspace_bytes(
      SumOp{true}, std::array{gradients, Tensor::dense(square_sum_.get(), 1, 1)}, {}));
}

void Optimizer::restore(const OptimizerState& state, bool same_compute_dtype) {
  if (is_dynamic_ && same_compute_dtype) state_ = state;
  state_.updates = state.updates;
}

// Sharded gradients are summed over the ranks. Replicated ones count once.
void Optimizer::sum_squares(const Tensor& total) {
  Backend& backend = *device_.backend;
  const Tensor gradients = store_.gradients();
  const auto add = [&](int64_t first, int64_t count) {
    for (const ElementRange& range : shared_.counted_in({first, count})) {
      for (const ElementRange& part : tied_.counted_in(range))
        backend.run(SumOp{true}, {Tensor::dense(gradients.address(0, part.first), 1, part.count), total},
                    {workspace_.get()});
    }
  };
  const int64_t split =
      store_.sharding().ranks > 1 && store_.sharding().stage > 0 ? store_.matrix_elements() : 0;
  backend.zero(total.data, 4);
  add(0, split);
  if (split > 0) store_.sum_over_ranks(total);
  add(split, gradients.cols - split);
  shared_.sum_over_ranks(total);
  tied_.sum_over_stages(total);
}

void Optimizer::launch(double learning_rate) {
  const Tensor square_sum = Tensor::dense(square_sum_.get(), 1, 1);
  op_.step = state_.updates + 1;
  op_.learning_rate = static_cast<float>(learning_rate);
  op_.gradient_scale = 1 / loss_scale();
  if (store_.sharding().ranks > 1)
    Trace::record(device_.trace.get(), "finish_gradients", "", [&] { store_.finish_gradients(); });
  Trace::record(device_.trace.get(), AdamWOp::kName, "", [&] {
    shared_.sum();
    tied_.sum();
    sum_squares(square_sum);
    if (store_.trained().cols == 0) return;  // a stage may have nothing to train
    device_.backend->run(op_, {square_sum, store_.update_trained(), store_.gradients(), mean(), variance()});
  });
}

double Optimizer::finish() {
  float square_sum = 0;
  device_.backend->download(&square_sum, square_sum_.get(), 4);
  const double norm = std::sqrt(square_sum) / loss_scale();
  state_.updates += std::isfinite(norm);
  if (is_dynamic_) adapt_scale(!std::isfinite(norm));
  return norm;
}

void Optimizer::adapt_scale(bool overflowed) {
  if (overflowed) {
    state_.good_steps = 0;
    if (++state_.overflows >= scaling_.hysteresis)
      state_.loss_scale = std::max(state_.loss_scale / 2, scaling_.least);
  } else if (++state_.good_steps % scaling_.window == 0) {
    state_.loss_scale *= 2;
    state_.overflows = 0;
  }
}

}  // namespace lathe
