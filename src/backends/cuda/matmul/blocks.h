#pragma once

#include "backends/cuda/matmul/matmul.h"

// Weights of type int8 and int4, and those in block formats.
namespace lathe::cuda {

void encode_blocks(const Tensor& weight, const Tensor& blocks, Context& c);

// to[i] = row `first_row + i` of the weight, or row ids[i] if there are ids, from column `first_col` on.
void decode_blocks(const Tensor& blocks, const Tensor& ids, int64_t first_row, int64_t first_col,
                   const Tensor& to, Context& c);

// The same for DType::blocks alone.
void unpack_segments(const Tensor& weight, const Tensor& ids, int64_t first_row, int64_t first_col,
                     const Tensor& to, Context& c);

// x * weight^T for DType::blocks and up to this many rows, with no copy of the weight.
constexpr int kBlockMatvecRows = 8;
void block_matvec(const MatmulArgs& args, Context& c);

// For a matmul whose `b` is such a weight.
void quantized_matmul(const MatmulArgs& args, Context& c);

// The size of MatmulArgs::workspace, if the other operand is of type `dtype`. 0 for any other kind of weight.
int64_t dequantize_workspace_bytes(const Tensor& weight, DType dtype, const Device& device);

}  // namespace lathe::cuda
