#include <algorithm>

#include "backends/cpu/matmul/weight_matmul.h"
#include "backends/cpu/ops/kernels.h"
#include "backends/cpu/ops/row_sums.h"

namespace lathe::cpu {
namespace {

// Enough rows to hide the weight's trip from memory, in at most 64 MiB unless the vocabulary is huge.
Tensor logits_chunk(const Args<LinearCrossEntropyOp>& t, void* memory) {
  const int64_t vocabulary = t.weight.rows;
  const int64_t rows = std::clamp<int64_t>((16 << 20) / vocabulary, 96, 516);
  return {memory, std::min(rows, t.x.rows), vocabulary, padded_stride(vocabulary)};
}

// Turns rows of the product, from row `first` of the op's, into their losses and, with dx, their gradients.
void take_losses(Context& c, const Args<LinearCrossEntropyOp>& t, const Tensor& product, int64_t first,
                 float* partials) {
  const auto take_loss = [&](int64_t row, float* logits) {
    *t.losses.row(first + row) = c.simd.cross_entropy(logits, product.cols, index_at(t.targets, first + row),
                                                      t.dx ? t.scale.row(0) : nullptr);
  };
  if (!t.logit_scale) return c.for_rows(product, [&](int64_t row) { take_loss(row, product.row(row)); });
  // A row of logits is made, used and dropped while it is in cache.
  const RescaleRow rescale{t.logit_scale.row(0), t.logit_bias.row(0), product.cols};
  const auto take_rescaled = [&](int64_t begin, int64_t end, float* d_scale, float* d_bias, int thread) {
    float* logits = c.scratch(thread, product.cols);
    for (int64_t row = begin; row < end; ++row) {
      c.simd.rescale(rescale, product.row(row), logits);
      take_loss(row, logits);
      if (t.dx) c.simd.rescale_backward(rescale, product.row(row), logits, product.row(row), d_scale, d_bias);
    }
  };
  for_chunks_with_sums(c, partials, product.rows, t.d_logit_scale, t.d_logit_bias, take_rescaled);
}

}  // namespace

int64_t workspace(const LinearCrossEntropyOp&, const Args<LinearCrossEntropyOp>& t, const VectorKernels&) {
  const Tensor logits = logits_chunk(t, nullptr);
  return logits.rows * logits.stride * 4 +
         std::max({weight_product_workspace(t.x, {t.weight, true}),
                   partial_bytes(logits.rows, t.d_logit_scale, t.d_logit_bias),
                   t.dx ? weight_product_workspace(logits, {t.backward_weight}) : 0});
}

void run(const LinearCrossEntropyOp& op, const Args<LinearCrossEntropyOp>& t, Context& c) {
  if (t.x.rows == 0) return;
  const Tensor room = logits_chunk(t, c.workspace);
  const ProductOptions write{op.compute_dtype, false, room.row(room.rows)}, add{op.compute_dtype, true};
  const int64_t chunk = ceil_div(t.x.rows, ceil_div(t.x.rows, room.rows));
  for (int64_t first = 0; first < t.x.rows; first += chunk) {
    const int64_t rows = std::min(chunk, t.x.rows - first);
    const Tensor x = t.x.row_range(first, rows), logits = room.row_range(0, rows);
    multiply_by_weight(c, logits, x, {t.weight, true}, write);
    take_losses(c, t, logits, first, room.row(room.rows));
    if (t.dx) multiply_by_weight(c, t.dx.row_range(first, rows), logits, {t.backward_weight}, write);
    if (t.d_weight) multiply(c, t.d_weight, {logits, true}, {x}, add);
  }
}

}  // namespace lathe::cpu
