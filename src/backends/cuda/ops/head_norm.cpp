// QK-norm: an RMSNorm of each query and key head.
#include <algorithm>

#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

Tensor columns_of(const HeadNormOp::Part& part, const Tensor& qkv) {
  return qkv.col_range(part.first, part.cols);
}

}  // namespace

void run(const HeadNormOp& op, const Args<HeadNormOp>& t, Context& c) {
  const auto part = [&](const HeadNormOp::Part& p, const Tensor& weight) {
    run(p.norm, {.x = columns_of(p, t.qkv), .weight = weight, .y = columns_of(p, t.y)}, c);
  };
  part(op.queries(t.query_weight), t.query_weight);
  part(op.keys(t.key_weight), t.key_weight);
  if (op.norms_values) return part(op.values(), {});
  copy_matrix(columns_of(op.values(), t.qkv), columns_of(op.values(), t.y), c);
}

// The keys use the workspace after the queries.
int64_t workspace(const HeadNormBackwardOp& op, const Args<HeadNormBackwardOp>& t, const Context& c) {
  const auto part = [&](const HeadNormOp::Part& p, const Tensor& d_weight) {
    return workspace(NormBackwardOp{p.norm}, {.x = columns_of(p, t.qkv), .d_weight = d_weight}, c);
  };
  return std::max(part(op.forward.queries(t.query_weight), t.d_query_weight),
                  part(op.forward.keys(t.key_weight), t.d_key_weight));
}

void run(const HeadNormBackwardOp& backward, const Args<HeadNormBackwardOp>& t, Context& c) {
  const HeadNormOp& op = backward.forward;
  const auto part = [&](const HeadNormOp::Part& p, const Tensor& weight, const Tensor& d_weight) {
    run(NormBackwardOp{p.norm},
        {.x = columns_of(p, t.qkv),
         .weight = weight,
         .dy = columns_of(p, t.dy),
         .dx = columns_of(p, t.d_qkv),
         .d_weight = d_weight},
        c);
  };
  part(op.queries(t.query_weight), t.query_weight, t.d_query_weight);
  part(op.keys(t.key_weight), t.key_weight, t.d_key_weight);
  if (op.norms_values) return part(op.values(), {}, {});
  copy_matrix(columns_of(op.values(), t.dy), columns_of(op.values(), t.d_qkv), c);
}

}  // namespace lathe::cuda
