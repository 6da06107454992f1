#pragma once

#include "backends/cuda/matmul/matmul.h"

// Weights of type int8 and int4.
namespace lathe::cuda {

void encode_blocks(const Tensor& weight, const Tensor& blocks, Context& c);

// to[i] = row `first_row + i` of the weight, or row ids[i] if there are ids, from column `first_col` on.
void decode_blocks(const Tensor& blocks, const Tensor& ids, int64_t first_row, int64_t first_col,
                   const Tensor& to, Context& c);

// For a product whose `b` is such a weight.
void multiply_by_blocks(const Product& product, Context& c);

// What Product::room has to hold, if the other factor is of type `dtype`. 0 for any other kind of weight.
int64_t room_for_blocks(const Tensor& weight, DType dtype, const Device& device);

}  // namespace lathe::cuda
