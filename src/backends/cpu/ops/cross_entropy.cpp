#include <algorithm>

#include "backends/cpu/matmul/weight_matmul.h"
#include "backends/cpu/ops/kernels.h"
#include "backends/cpu/ops/online_cross_entropy.h"
#include "backends/cpu/ops/row_sums.h"

namespace lathe::cpu {
namespace {

// The fused linear cross-entropy holds one chunk of logits at a time. It has enough rows to hide loading the
// weight, in at most 64 MiB unless the vocabulary is huge.
Tensor logits_chunk(const Args<LinearCrossEntropyOp>& t, void* memory) {
  const int64_t vocabulary = t.weight.rows;
  const int64_t rows = std::clamp<int64_t>((16 << 20) / vocabulary, 96, 516);
  return {memory, std::min(rows, t.x.rows), vocabulary, padded_stride(vocabulary)};
}

// Computes the losses of a chunk of the head's output, which starts at the op's row `first`. With dx, the
// chunk is overwritten by its gradient.
void compute_losses(Context& c, const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t,
                    const Tensor& raw_logits, int64_t first, float* partials) {
  const auto compute_loss = [&](int64_t row, float* logits) {
    const int64_t target = index_at(t.targets, first + row);
    const float* scale = t.dx ? t.scale.row(first + row) : nullptr;
    *t.losses.row(first + row) =
        op.logit_cap > 0 ? c.simd.capped_cross_entropy(logits, op.logit_cap, op.temperature, raw_logits.cols,
                                                       target, scale)
                         : c.simd.cross_entropy(logits, op.temperature, raw_logits.cols, target, scale);
  };
  if (!t.logit_scale)
    return c.for_rows(raw_logits, [&](int64_t row) { compute_loss(row, raw_logits.row(row)); });
  // A row of logits is made, used and dropped while it is in cache.
  const RescaleRow rescale{t.logit_scale.row(0), t.logit_bias.row(0), raw_logits.cols};
  const auto compute_rescaled = [&](int64_t begin, int64_t end, float* d_scale, float* d_bias, int thread) {
    float* logits = c.scratch(thread, raw_logits.cols);
    for (int64_t row = begin; row < end; ++row) {
      c.simd.rescale(rescale, raw_logits.row(row), logits);
      compute_loss(row, logits);
      if (t.dx)
        c.simd.rescale_backward(rescale, raw_logits.row(row), logits, raw_logits.row(row), d_scale, d_bias);
    }
  };
  for_chunks_with_sums(c, partials, raw_logits.rows, t.d_logit_scale, t.d_logit_bias, compute_rescaled);
}

}  // namespace

int64_t workspace(const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t, const VectorKernels&) {
  if (has_online_cross_entropy(op, t)) return online_cross_entropy_workspace(t);
  const Tensor logits = logits_chunk(t, nullptr);
  return logits.rows * logits.stride * 4 +
         std::max({weight_matmul_workspace(t.x, {t.weight, true}),
                   partial_bytes(logits.rows, t.d_logit_scale, t.d_logit_bias),
                   t.dx ? weight_matmul_workspace(logits, {t.backward_weight}) : 0});
}

void run(const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t, Context& c) {
  if (t.x.rows == 0) return;
  if (has_online_cross_entropy(op, t)) return online_cross_entropy(c, op, t);
  const Tensor buffer = logits_chunk(t, c.workspace);
  const MatmulOptions write{op.compute_dtype, false, buffer.row(buffer.rows)}, add{op.compute_dtype, true};
  const int64_t chunk = ceil_div(t.x.rows, ceil_div(t.x.rows, buffer.rows));
  for (int64_t first = 0; first < t.x.rows; first += chunk) {
    const int64_t rows = std::min(chunk, t.x.rows - first);
    const Tensor x = t.x.row_range(first, rows), logits = buffer.row_range(0, rows);
    weight_matmul(c, logits, x, {t.weight, true}, write);
    compute_losses(c, op, t, logits, first, buffer.row(buffer.rows));
    if (t.dx) weight_matmul(c, t.dx.row_range(first, rows), logits, {t.backward_weight}, write);
    if (t.d_weight) matmul(c, t.d_weight, {logits, true}, {x}, add);
  }
}

}  // namespace lathe::cpu
