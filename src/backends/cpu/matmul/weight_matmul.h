#pragma once

#include "backends/cpu/matmul/matmul.h"

// multiply() for a right factor that is a weight, and so may be int8 or int4. Those need a workspace.
namespace lathe::cpu {

int64_t weight_product_workspace(const Tensor& a, const Factor& weight);

// result = a * weight. It does not accumulate.
void multiply_by_weight(Context& c, const Tensor& result, const Tensor& a, const Factor& weight,
                        const ProductOptions& options);

// As multiply_by_weight() deals a weight out for few rows.
Lookahead::Pieces pieces_of(Context& c, const Tensor& weight);

}  // namespace lathe::cpu
