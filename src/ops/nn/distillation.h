#pragma once

#include <string_view>

#include "ops/operands.h"

namespace lathe {

// The generalised Jensen-Shannon divergence of a student's distribution p from a teacher's q. With
// m = (1 - beta) p + beta q, it is beta KL(q | m) + (1 - beta) KL(p | m). That vanishes at both ends, so beta
// 0 stands for KL(q | p), and beta 1 for KL(p | q).
struct Divergence {
  float beta = 1;
  float temperature = 1;  // divides both models' logits, after their caps
};

// Two heads fused with that loss, a chunk of rows at a time. The student's logits are x * weight^T, and the
// teacher's are teacher_x * teacher_weight^T. The widths may differ, but not the vocabularies. The other
// operands are as in LinearCrossEntropyOp, and the teacher gets no gradient.
struct DistillationOp {
  DType compute_dtype = DType::f32;
  Divergence divergence;
  float logit_cap = 0, teacher_cap = 0;  // if set, those logits end in a SoftCapOp

  static constexpr std::string_view kName = "distillation";
  template <class T>
  struct Operands {
    Read<T> x;
    Weight<T> weight;
    BackwardWeight<T> backward_weight;
    Read<T> teacher_x;
    Weight<T> teacher_weight;
    Read<T> scale;
    Written<T> losses, dx;
    WeightGradient<T> d_weight;
  };
};

}  // namespace lathe
