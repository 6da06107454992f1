#pragma once

#include "backends/cpu/matmul/matmul.h"

// x * weight^T, for a weight of type DType::blocks.
namespace lathe::cpu {

int64_t block_matmul_workspace(const Tensor& x);

void block_matmul(Context& c, const Tensor& y, const Tensor& x, const Tensor& weight,
                  const MatmulOptions& options);

}  // namespace lathe::cpu
