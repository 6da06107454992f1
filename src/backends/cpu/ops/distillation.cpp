#include <algorithm>

#include "backends/cpu/matmul/weight_matmul.h"
#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {
namespace {

// One model's chunk of logits, which the other's follows. They have enough rows to hide loading the weights,
// in at most 64 MiB together unless the vocabulary is huge.
Tensor distillation_chunk(const Args<DistillationOp>& t, void* memory) {
  const int64_t vocabulary = t.weight.rows;
  const int64_t rows = std::clamp<int64_t>((8 << 20) / vocabulary, 96, 516);
  return {memory, std::min(rows, t.x.rows), vocabulary, padded_stride(vocabulary)};
}

}  // namespace

int64_t workspace(const DistillationOp&, const Args<DistillationOp>& t, const VectorKernels&) {
  const Tensor logits = distillation_chunk(t, nullptr);
  return 2 * logits.rows * logits.stride * 4 +
         std::max({weight_matmul_workspace(t.x, {t.weight, true}),
                   weight_matmul_workspace(t.teacher_x, {t.teacher_weight, true}),
                   t.dx ? weight_matmul_workspace(logits, {t.backward_weight}) : 0});
}

void run(const DistillationOp& op, const Args<DistillationOp>& t, Context& c) {
  if (t.x.rows == 0) return;
  const Tensor buffer = distillation_chunk(t, c.workspace),
               teacher_buffer = distillation_chunk(t, buffer.row(buffer.rows));
  const MatmulOptions write{op.compute_dtype, false, teacher_buffer.row(buffer.rows)},
      add{op.compute_dtype, true};
  const DivergenceRow how{op.divergence.beta, op.divergence.temperature, op.logit_cap, buffer.cols};
  const int64_t chunk = ceil_div(t.x.rows, ceil_div(t.x.rows, buffer.rows));
  for (int64_t first = 0; first < t.x.rows; first += chunk) {
    const int64_t rows = std::min(chunk, t.x.rows - first);
    const Tensor x = t.x.row_range(first, rows), logits = buffer.row_range(0, rows),
                 teacher_logits = teacher_buffer.row_range(0, rows);
    weight_matmul(c, teacher_logits, t.teacher_x.row_range(first, rows), {t.teacher_weight, true}, write);
    weight_matmul(c, logits, x, {t.weight, true}, write);
    c.for_rows(logits, [&](int64_t row) {
      float *student = logits.row(row), *teacher = teacher_logits.row(row);
      if (op.logit_cap > 0) c.simd.soft_cap(student, op.logit_cap, how.count, student);
      if (op.teacher_cap > 0) c.simd.soft_cap(teacher, op.teacher_cap, how.count, teacher);
      *t.losses.row(first + row) =
          c.simd.divergence(how, student, teacher, t.dx ? t.scale.row(first + row) : nullptr);
    });
    if (t.dx) weight_matmul(c, t.dx.row_range(first, rows), logits, {t.backward_weight}, write);
    if (t.d_weight) matmul(c, t.d_weight, {logits, true}, {x}, add);
  }
}

}  // namespace lathe::cpu
