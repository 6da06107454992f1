#include "ops/nn/distillation.h"

#include <cmath>

#include "backends/conformance.h"

namespace lathe {
namespace {

TEST_P(Conformance, Distillation) {
  struct Shape {
    int64_t rows, width, teacher_width, vocabulary;
    Divergence divergence;
    bool gradients, trained;
    float cap = 0, teacher_cap = 0;
  };
  for (const Shape& s : {Shape{3, 16, 24, 7, {1, 1}, true, true},
                         {530, 9, 8, 37, {0, 2}, true, true},
                         {5, 32, 16, 2051, {0.3f, 0.8f}, true, false},
                         {9, 16, 8, 131, {0.5f, 1.5f}, true, true, 3, 2},
                         // So cold that most probabilities are 0 in f32.
                         {9, 16, 16, 131, {0.9f, 0.05f}, false, false},
                         {9, 16, 16, 131, {1, 0.05f}, false, false},
                         {0, 8, 8, 16, {1, 1}, true, true}}) {
    const auto form = [&](WeightUse use, bool trained) {
      return backend().weight_form(use, trained ? DType::f32 : DType::bf16, compute_dtype());
    };
    const Operand* w = weight(s.vocabulary, s.width, form(WeightUse::matmul, s.trained), 0.7f);
    // A log-probability is off by an epsilon of the logits, which reach about 10 over the temperature. The
    // logits' gradient enters two matmuls, which round it to the compute dtype; the reference does not.
    const double tolerance =
        (20 / s.divergence.temperature + 4 * std::sqrt(static_cast<double>(s.vocabulary + s.rows))) *
            0x1p-23 +
        (s.gradients && compute_dtype() != DType::f32 ? 2 * 0x1p-8 : 0);
    check(DistillationOp{compute_dtype(), s.divergence, s.cap, s.teacher_cap},
          {activation(s.rows, s.width), w,
           s.gradients ? same_weight(w, form(WeightUse::backward_matmul, s.trained)) : nullptr,
           activation(s.rows, s.teacher_width),
           weight(s.vocabulary, s.teacher_width, form(WeightUse::matmul, false), 0.7f),
           s.gradients ? floats(s.rows, 1, 0.25f) : nullptr, output(s.rows, 1, Operand::Role::f32),
           s.gradients ? output(s.rows, s.width) : nullptr,
           s.trained ? floats(s.vocabulary, s.width, 0.01f) : nullptr},
          tolerance);
  }
}

}  // namespace
}  // namespace lathe
