#include <algorithm>

#include "backends/cpu/matmul/matmul.h"
#include "backends/cpu/ops/kernels.h"
#include "backends/cpu/ops/row_sums.h"

namespace lathe::cpu {
namespace {

// One query head's columns in the operands of prefix attention.
struct Head {
  const Heads& heads;
  int64_t index;

  Tensor own(const Tensor& rows) const { return rows.col_range(index * heads.width, heads.width); }
  Tensor keys(const Tensor& prefix) const {
    return prefix.col_range(heads.key_column(index / heads.group()), heads.width);
  }
  Tensor values(const Tensor& prefix) const {
    return prefix.col_range(heads.value_column(index / heads.group()), heads.width);
  }
};

// weights = factor * softmax(scale * queries * keys^T). They are dense, so that one call exponentiates all
// the short rows.
void attention_weights(const VectorKernels& simd, const Tensor& weights, const Tensor& queries,
                       const Tensor& keys, float scale, float factor) {
  dot_rows_serial(simd, weights, queries, keys, scale);
  for (int64_t i = 0; i < weights.rows; ++i) {
    float* row = weights.row(i);
    const float row_max = simd.largest(row, weights.cols);
    for (int64_t j = 0; j < weights.cols; ++j) row[j] -= row_max;
  }
  simd.exponentiate(weights.row(0), 0, 1, weights.size(), weights.row(0));
  for (int64_t i = 0; i < weights.rows; ++i) {
    float *row = weights.row(i), sum = 0;
    for (int64_t j = 0; j < weights.cols; ++j) sum += row[j];
    const float normaliser = factor / sum;
    for (int64_t j = 0; j < weights.cols; ++j) row[j] *= normaliser;
  }
}

void copy_rows(const Tensor& from, const Tensor& to, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end && from.data != to.data; ++row)
    std::copy_n(from.row(row), from.cols, to.row(row));
}

}  // namespace

void run(const PrefixAttentionOp& op, const Args<PrefixAttentionOp>& t, Context& c) {
  c.for_ranges(t.y.rows, kChunkRows, [&](int64_t begin, int64_t end, int thread) {
    const int64_t rows = end - begin, length = t.prefix.rows;
    const Tensor weights = Tensor::dense(c.scratch(thread, rows * length), rows, length);
    copy_rows(t.attended, t.y, begin, end);
    for (Head head{op.heads, 0}; head.index < op.heads.query; ++head.index) {
      attention_weights(c.simd, weights, head.own(t.qkv.row_range(begin, rows)), head.keys(t.prefix),
                        op.scale, t.gate.row(0)[head.index]);
      matmul_serial(c.simd, head.own(t.y.row_range(begin, rows)), {weights}, head.values(t.prefix), true);
    }
  });
}

int64_t workspace(const PrefixAttentionBackwardOp&, const Args<PrefixAttentionBackwardOp>& t,
                  const VectorKernels&) {
  return partial_bytes(t.dy.rows, t.d_prefix, t.d_gate);
}

void run(const PrefixAttentionBackwardOp& op, const Args<PrefixAttentionBackwardOp>& t, Context& c) {
  const int64_t length = t.prefix.rows;
  const float scale = op.forward.scale;
  const auto chunk_backward = [&](int64_t begin, int64_t end, float* prefix_sums, float* d_gate, int thread) {
    const int64_t rows = end - begin;
    const Tensor d_prefix = Tensor::dense(prefix_sums, length, t.prefix.cols);
    const Tensor both = Tensor::dense(c.scratch(thread, 2 * rows * length), 2 * rows, length),
                 weights = both.row_range(0, rows), gradients = both.row_range(rows, rows);
    copy_rows(t.d_earlier, t.d_qkv, begin, end);
    for (Head head{op.forward.heads, 0}; head.index < head.heads.query; ++head.index) {
      const Tensor queries = head.own(t.qkv.row_range(begin, rows)),
                   dy = head.own(t.dy.row_range(begin, rows));
      const float gate = t.gate.row(0)[head.index];
      attention_weights(c.simd, weights, queries, head.keys(t.prefix), scale, 1);
      dot_rows_serial(c.simd, gradients, dy, head.values(t.prefix), 1);
      for (int64_t i = 0; i < rows; ++i) {
        float *weight = weights.row(i), *gradient = gradients.row(i);
        const float delta = c.simd.dot(weight, gradient, length);
        d_gate[head.index] += delta;
        for (int64_t j = 0; j < length; ++j) {
          weight[j] *= gate;
          gradient[j] = scale * weight[j] * (gradient[j] - delta);
        }
      }
      matmul_serial(c.simd, head.keys(d_prefix), {gradients, true}, queries, true);
      matmul_serial(c.simd, head.values(d_prefix), {weights, true}, dy, true);
      if (t.d_qkv)
        matmul_serial(c.simd, head.own(t.d_qkv.row_range(begin, rows)), {gradients}, head.keys(t.prefix),
                      true);
    }
  };
  for (int64_t row = 0; row < length; ++row) std::fill_n(t.d_prefix.row(row), t.d_prefix.cols, 0.0f);
  for_chunks_with_sums(c, c.workspace, t.dy.rows, t.d_prefix, t.d_gate, chunk_backward);
}

void run(const RescaleOp&, const Args<RescaleOp>& t, Context& c) {
  c.for_rows(t.y, [&](int64_t row) {
    c.simd.rescale({t.scale.row(0), t.bias.row(0), t.y.cols}, t.x.row(row), t.y.row(row));
  });
}

int64_t workspace(const RescaleBackwardOp&, const Args<RescaleBackwardOp>& t, const VectorKernels&) {
  return partial_bytes(t.dy.rows, t.d_scale, t.d_bias);
}

void run(const RescaleBackwardOp&, const Args<RescaleBackwardOp>& t, Context& c) {
  const RescaleRow rescale{t.scale.row(0), t.bias.row(0), t.dy.cols};
  for_chunks_with_sums(c, c.workspace, t.dy.rows, t.d_scale, t.d_bias,
                       [&](int64_t begin, int64_t end, float* d_scale, float* d_bias, int) {
                         for (int64_t row = begin; row < end; ++row)
                           c.simd.rescale_backward(rescale, t.x.row(row), t.dy.row(row), t.dx.row(row),
                                                   d_scale, d_bias);
                       });
}

void run(const AccumulateOp&, const Args<AccumulateOp>& t, Context& c) {
  c.for_rows(t.x,
             [&](int64_t row) { c.simd.add(t.total.row(row), t.x.row(row), t.x.cols, t.total.row(row)); });
}

}  // namespace lathe::cpu
