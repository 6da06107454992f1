#pragma once

#include "backends/cpu/matmul/matmul.h"

// matmul() for a B that is a weight, and so may be int8, int4 or in a block format. Those need a workspace.
namespace lathe::cpu {

int64_t weight_matmul_workspace(const Tensor& a, const MatmulOperand& weight);

// result = a * weight. It does not accumulate.
void weight_matmul(Context& c, const Tensor& result, const Tensor& a, const MatmulOperand& weight,
                   const MatmulOptions& options);

// The chunks in which weight_matmul() divides a weight among threads, when there are few rows.
WeightPrefetcher::Chunks chunks_of(Context& c, const Tensor& weight);

}  // namespace lathe::cpu
