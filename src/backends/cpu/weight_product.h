#pragma once

#include "backends/cpu/product.h"

// multiply() for a right factor that is a weight, and so may be int8 or int4. Those need a workspace.
namespace lathe::cpu {

int64_t weight_product_workspace(const Tensor& a, const Factor& weight);

// result = a * weight. It does not accumulate.
void multiply_by_weight(Context& c, const Tensor& result, const Tensor& a, const Factor& weight,
                        const ProductOptions& options);

}  // namespace lathe::cpu
