#pragma once

#include <optional>

#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {

// A fused matvec (GEMV): y = x * weight^T + bias for a few rows, which is bound by reading the weight. The
// optional parts fuse the neighbouring ops of a decoding step. y may alias `residual`, and nothing else.
struct MatvecArgs {
  Tensor x, weight, bias, y;

  // LoRA without dropout. A smaller matvec with the same prologue runs first, for x * lora_a^T.
  Lora lora;
  Tensor lora_a, lora_b;

  // The prologue normalises x.
  NormOp norm;
  Tensor norm_weight, norm_bias;

  // The epilogue is one of: adding a residual; an activation; or, for queries, keys and values, RoPE and the
  // cache write, each optional.
  Tensor residual;
  std::optional<ActivationOp> activation;
  Heads heads;
  Tensor rope_table;
  Args<CachedAttentionOp> cached;
};

bool suits_matvec(const Tensor& x, const Tensor& weight, const Device& device);
// For all its parts.
bool suits_matvec(const MatvecArgs& args, const Device& device);

// What its blocks and those of the next matvec hold on one SM.
int64_t matvec_shared_bytes_per_sm(const Tensor& x);

void matvec(const MatvecArgs& args, Context& c);

}  // namespace lathe::cuda
