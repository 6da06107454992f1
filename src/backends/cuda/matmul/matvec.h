#pragma once

#include <optional>

#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {

// y = x * weight^T + bias for a few rows, where only the time to read the weight counts. The optional parts
// fold in the neighbouring ops of a decoding step. y may lie over `residual`, and over nothing else.
struct VectorProduct {
  Tensor x, weight, bias, y;

  // First, x is normalised.
  NormOp norm;
  Tensor norm_weight, norm_bias;

  // Last comes one of: adding a residual; an activation; or, for queries, keys and values, RoPE and the cache
  // write, each optional.
  Tensor residual;
  std::optional<ActivationOp> activation;
  Heads heads;
  Tensor rope_table;
  Args<CachedAttentionOp> cached;
};

bool suits_vector_product(const Tensor& x, const Tensor& weight, const Device& device);

void multiply(const VectorProduct& product, Context& c);

}  // namespace lathe::cuda
