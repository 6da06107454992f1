// QK-norm: an RMSNorm of each query and key head.
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

Tensor query_columns(const Heads& heads, const Tensor& qkv) { return qkv.col_range(0, heads.query_width()); }
Tensor key_columns(const Heads& heads, const Tensor& qkv) {
  return qkv.col_range(heads.key_column(0), heads.key_value_width());
}
Tensor value_columns(const Heads& heads, const Tensor& qkv) {
  return qkv.col_range(heads.value_column(0), heads.key_value_width());
}

}  // namespace

void run(const HeadNormOp& op, const Args<HeadNormOp>& t, Context& c) {
  const auto part = [&](auto columns, const Tensor& weight) {
    run(NormOp{NormKind::rms, op.epsilon},
        {.x = columns(op.heads, t.qkv), .weight = weight, .y = columns(op.heads, t.y)}, c);
  };
  part(query_columns, t.query_weight);
  part(key_columns, t.key_weight);
  copy_matrix(value_columns(op.heads, t.qkv), value_columns(op.heads, t.y), c);
}

// The queries have at least as many heads as the keys, which use the same workspace after them.
int64_t workspace(const HeadNormBackwardOp& op, const Args<HeadNormBackwardOp>& t, const Context& c) {
  return workspace(NormBackwardOp{},
                   {.x = query_columns(op.forward.heads, t.qkv),
                    .weight = t.query_weight,
                    .d_weight = t.d_query_weight ? t.d_query_weight : t.d_key_weight},
                   c);
}

void run(const HeadNormBackwardOp& op, const Args<HeadNormBackwardOp>& t, Context& c) {
  const Heads& heads = op.forward.heads;
  const auto part = [&](auto columns, const Tensor& weight, const Tensor& d_weight) {
    run(NormBackwardOp{{NormKind::rms, op.forward.epsilon}},
        {.x = columns(heads, t.qkv),
         .weight = weight,
         .dy = columns(heads, t.dy),
         .dx = columns(heads, t.d_qkv),
         .d_weight = d_weight},
        c);
  };
  part(query_columns, t.query_weight, t.d_query_weight);
  part(key_columns, t.key_weight, t.d_key_weight);
  copy_matrix(value_columns(heads, t.dy), value_columns(heads, t.d_qkv), c);
}

}  // namespace lathe::cuda
