#include <algorithm>

#include "backends/cpu/ops/kernels.h"
#include "backends/cpu/ops/row_sums.h"

namespace lathe::cpu {
namespace {

// A micro-batch of 1,024 tokens then has a chunk for each of 64 threads.
constexpr int64_t kNormChunkRows = 16;

// Calls body(row, d_first, d_second).
template <class Body>
void for_rows_with_sums(Context& c, int64_t rows, const Tensor& first, const Tensor& second,
                        const Body& body) {
  for_chunks_with_sums(
      c, c.workspace, rows, first, second,
      [&](int64_t begin, int64_t end, float* d_first, float* d_second, int) {
        for (int64_t row = begin; row < end; ++row) body(row, d_first, d_second);
      },
      kNormChunkRows);
}

void pass_values(const Heads& heads, const Tensor& from, const Tensor& to, int64_t row) {
  const int64_t column = heads.value_column(0);
  if (from.data != to.data)
    std::copy_n(from.row(row) + column, heads.key_value_width(), to.row(row) + column);
}

NormRow norm_row(const NormOp& op, int64_t cols, const Tensor& weight) {
  return {op.kind == NormKind::layer, op.epsilon, op.width_in(cols), row_or_null(weight, 0),
          op.weight_offset};
}

}  // namespace

void run(const NormOp& op, const Args<NormOp>& t, Context& c) {
  const NormRow norm = norm_row(op, t.x.cols, t.weight);
  c.for_rows(t.x, [&](int64_t row) {
    if (t.residual) c.simd.add(t.x.row(row), t.residual.row(row), t.x.cols, t.sum.row(row));
    const float *x = (t.residual ? t.sum : t.x).row(row), *bias = row_or_null(t.bias, 0);
    for (int64_t at = 0; at < t.x.cols; at += norm.width) {
      t.y.dtype == DType::bf16
          ? c.simd.norm_to_bf16(norm, x + at, bias, static_cast<uint16_t*>(t.y.address(row, at)))
          : c.simd.norm(norm, x + at, bias, t.y.row(row) + at);
    }
  });
}

int64_t workspace(const NormBackwardOp&, const Args<NormBackwardOp>& t, const VectorKernels&) {
  return partial_bytes(t.x.rows, t.d_weight, t.d_bias, kNormChunkRows);
}

void run(const NormBackwardOp& op, const Args<NormBackwardOp>& t, Context& c) {
  const NormRow norm = norm_row(op.forward, t.x.cols, t.weight);
  for_rows_with_sums(c, t.x.rows, t.d_weight, t.d_bias, [&](int64_t row, float* d_weight, float* d_bias) {
    for (int64_t at = 0; at < t.x.cols; at += norm.width) {
      c.simd.norm_backward(norm, t.x.row(row) + at, t.dy.row(row) + at,
                           t.d_sum ? t.d_sum.row(row) + at : nullptr, t.dx.row(row) + at, d_weight, d_bias);
    }
  });
}

void run(const HeadNormOp& op, const Args<HeadNormOp>& t, Context& c) {
  c.for_rows(t.y, [&](int64_t row) {
    const auto part = [&](const HeadNormOp::Part& p, const Tensor& weight) {
      const NormRow norm = norm_row(p.norm, p.cols, weight);
      for (int64_t at = p.first; at < p.first + p.cols; at += norm.width)
        c.simd.norm(norm, t.qkv.row(row) + at, nullptr, t.y.row(row) + at);
    };
    part(op.queries(t.query_weight), t.query_weight);
    part(op.keys(t.key_weight), t.key_weight);
    op.norms_values ? part(op.values(), {}) : pass_values(op.heads, t.qkv, t.y, row);
  });
}

int64_t workspace(const HeadNormBackwardOp&, const Args<HeadNormBackwardOp>& t, const VectorKernels&) {
  return partial_bytes(t.qkv.rows, t.d_query_weight, t.d_key_weight, kNormChunkRows);
}

void run(const HeadNormBackwardOp& backward, const Args<HeadNormBackwardOp>& t, Context& c) {
  const HeadNormOp& op = backward.forward;
  const auto one_row = [&](int64_t row, float* d_query, float* d_key) {
    const auto part = [&](const HeadNormOp::Part& p, const Tensor& weight, float* d_weight) {
      const NormRow norm = norm_row(p.norm, p.cols, weight);
      for (int64_t at = p.first; at < p.first + p.cols; at += norm.width) {
        c.simd.norm_backward(norm, t.qkv.row(row) + at, t.dy.row(row) + at, nullptr, t.d_qkv.row(row) + at,
                             d_weight, nullptr);
      }
    };
    part(op.queries(t.query_weight), t.query_weight, d_query);
    part(op.keys(t.key_weight), t.key_weight, d_key);
    op.norms_values ? part(op.values(), {}, nullptr) : pass_values(op.heads, t.dy, t.d_qkv, row);
  };
  for_rows_with_sums(c, t.qkv.rows, t.d_query_weight, t.d_key_weight, one_row);
}

}  // namespace lathe::cpu
