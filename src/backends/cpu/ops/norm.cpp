#include <algorithm>

#include "backends/cpu/ops/kernels.h"
#include "backends/cpu/ops/row_sums.h"

namespace lathe::cpu {
namespace {

// Calls body(row, d_first, d_second).
template <class Body>
void for_rows_with_sums(Context& c, int64_t rows, const Tensor& first, const Tensor& second,
                        const Body& body) {
  for_chunks_with_sums(c, c.workspace, rows, first, second,
                       [&](int64_t begin, int64_t end, float* d_first, float* d_second, int) {
                         for (int64_t row = begin; row < end; ++row) body(row, d_first, d_second);
                       });
}

void pass_values(const Heads& heads, const Tensor& from, const Tensor& to, int64_t row) {
  const int64_t column = heads.value_column(0);
  if (from.data != to.data)
    std::copy_n(from.row(row) + column, heads.key_value_width(), to.row(row) + column);
}

}  // namespace

void run(const NormOp& op, const Args<NormOp>& t, Context& c) {
  const NormRow norm{op.kind == NormKind::layer, op.epsilon, t.x.cols, t.weight.row(0)};
  c.for_rows(t.x, [&](int64_t row) {
    if (t.residual) c.simd.add(t.x.row(row), t.residual.row(row), norm.width, t.sum.row(row));
    c.simd.norm(norm, (t.residual ? t.sum : t.x).row(row), row_or_null(t.bias, 0), t.y.row(row));
  });
}

int64_t workspace(const NormBackwardOp&, const Args<NormBackwardOp>& t, const VectorKernels&) {
  return partial_bytes(t.x.rows, t.d_weight, t.d_bias);
}

void run(const NormBackwardOp& op, const Args<NormBackwardOp>& t, Context& c) {
  const NormRow norm{op.forward.kind == NormKind::layer, op.forward.epsilon, t.x.cols, t.weight.row(0)};
  for_rows_with_sums(c, t.x.rows, t.d_weight, t.d_bias, [&](int64_t row, float* d_weight, float* d_bias) {
    c.simd.norm_backward(norm, t.x.row(row), t.dy.row(row), row_or_null(t.d_sum, row), t.dx.row(row),
                         d_weight, d_bias);
  });
}

void run(const HeadNormOp& op, const Args<HeadNormOp>& t, Context& c) {
  const Heads& heads = op.heads;
  c.for_rows(t.y, [&](int64_t row) {
    for (int64_t at = 0; at < heads.value_column(0); at += heads.width) {
      const Tensor& weight = at < heads.query_width() ? t.query_weight : t.key_weight;
      c.simd.norm({false, op.epsilon, heads.width, weight.row(0)}, t.qkv.row(row) + at, nullptr,
                  t.y.row(row) + at);
    }
    pass_values(heads, t.qkv, t.y, row);
  });
}

int64_t workspace(const HeadNormBackwardOp&, const Args<HeadNormBackwardOp>& t, const VectorKernels&) {
  return partial_bytes(t.qkv.rows, t.d_query_weight, t.d_key_weight);
}

void run(const HeadNormBackwardOp& op, const Args<HeadNormBackwardOp>& t, Context& c) {
  const Heads& heads = op.forward.heads;
  for_rows_with_sums(c, t.qkv.rows, t.d_query_weight, t.d_key_weight,
                     [&](int64_t row, float* d_query, float* d_key) {
                       for (int64_t at = 0; at < heads.value_column(0); at += heads.width) {
                         const bool query = at < heads.query_width();
                         const NormRow norm{false, op.forward.epsilon, heads.width,
                                            (query ? t.query_weight : t.key_weight).row(0)};
                         c.simd.norm_backward(norm, t.qkv.row(row) + at, t.dy.row(row) + at, nullptr,
                                              t.d_qkv.row(row) + at, query ? d_query : d_key, nullptr);
                       }
                       pass_values(heads, t.dy, t.d_qkv, row);
                     });
}

}  // namespace lathe::cpu
