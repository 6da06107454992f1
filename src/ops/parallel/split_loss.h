#pragma once

#include <string_view>

#include "ops/nn/cross_entropy.h"
#include "ops/nn/linear.h"
#include "ops/operands.h"

// Cross-entropy where each tensor rank has the logits of only some tokens, from `first_token` on.
namespace lathe {

// What the other ranks need to know of a row of logits. Both matrices are f32, and a row of `stats` holds:
//   the largest logit m;   the sum of exp((logit - m) / temperature);   the target's logit, or else 0
struct LogitStatsOp {
  static constexpr int64_t kColumns = 3;

  int64_t first_token = 0;
  float temperature = 1;

  static constexpr std::string_view kName = "logit_stats";
  template <class T>
  struct Operands {
    Read<T> logits, targets;
    Written<T> stats;
  };
};

// The losses over the whole vocabulary, from every rank's `stats`, one under another. With `scale`, it also
// gives the gradient of sum(scale[i] * losses[i]) by this rank's logits. With a cap, the logits are capped
// already, and the gradient is that of the uncapped ones. d_logits may be `logits` if it is f32.
struct LogitLossOp {
  LogitStatsOp own;
  float logit_cap = 0;

  static constexpr std::string_view kName = "logit_loss";
  template <class T>
  struct Operands {
    Read<T> logits, targets, stats, scale;
    Written<T> losses, d_logits;
  };
};

// A LinearCrossEntropyOp with a part of the head. Every rank gets the whole losses, and a term of dx. The
// session's TensorGroup runs it a chunk of rows at a time, as other ops with one all-gather among them.
// The last three operands are its buffers, and `logits` has a chunk's rows. d_logits is absent if the
// gradient can replace the logits.
struct SplitLossOp {
  LinearCrossEntropyOp loss;
  int64_t first_token = 0;

  static constexpr std::string_view kName = "split_cross_entropy";
  template <class T>
  struct Operands {
    LinearCrossEntropyOp::Operands<T> loss;
    Written<T> logits, d_logits, stats;
  };
};

// The operands of its two matmuls, for some rows.
struct LossChunk {
  Args<LinearOp> forward;
  Args<LinearBackwardOp> backward;

  LossChunk(const Args<SplitLossOp>& t, int64_t first, int64_t rows) {
    const auto of_chunk = [&](const Tensor& buffer) {
      return buffer.row_range(0, rows).col_range(0, t.loss.weight.rows);
    };
    forward = {.x = t.loss.x.row_range(first, rows), .weight = t.loss.weight, .y = of_chunk(t.logits)};
    if (!t.loss.dx) return;
    backward = {.x = t.loss.d_weight ? forward.x : Tensor{},
                .weight = t.loss.backward_weight,
                .dy = of_chunk(t.d_logits ? t.d_logits : t.logits),
                .dx = t.loss.dx.row_range(first, rows),
                .d_weight = t.loss.d_weight};
  }
};

}  // namespace lathe
