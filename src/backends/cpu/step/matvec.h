#pragma once

#include <optional>
#include <vector>

#include "backends/cpu/matmul/block_weight.h"
#include "backends/cpu/matmul/matmul.h"
#include "backends/cpu/matmul/quantized_weight.h"
#include "ops/nn/linear.h"

namespace lathe::cpu {

// A linear op's x * weight^T for at most kFewRows rows, in pieces that any thread can run. It gives the same
// bits as weight_matmul(). The pieces read a packed copy of x, so x's memory is free once that is made.
class Matvec {
 public:
  // Whether the op has few rows, and a packed weight that a microkernel reads, in evenly spaced panels.
  static bool takes(const VectorKernels& simd, const Args<LinearOp>& t);

  Matvec(Context& c, DType compute_dtype, const Args<LinearOp>& t);

  // Pieces start at multiples of this many columns.
  int64_t column_unit() const { return unit_; }
  // The weight, as `count` pieces that are `cols` wide.
  WeightPrefetcher::Chunks chunks(int64_t count, int64_t cols) const;

  int64_t packed_input_bytes() const { return packed_bytes_; }
  void pack_input(void* packed) const;
  // Writes columns [begin, end) of y.
  void multiply(const void* packed, int64_t begin, int64_t end, int thread) const;

 private:
  void multiply_floats(const void* packed, int64_t begin, int64_t end) const;
  void multiply_integers(const void* packed, int64_t begin, int64_t end, int thread) const;
  void multiply_blocks(const void* packed, int64_t begin, int64_t end) const;

  const VectorKernels& simd_;
  DType compute_dtype_;
  Tensor x_, weight_, y_;
  int64_t unit_ = 0, depth_ = 0, packed_bytes_ = 0;
  int64_t packed_row_ = 0;  // in words, InputBlocks or InputChunks
  std::optional<QuantizedWeight> quantized_;
  std::vector<BlockSegment> segments_;
};

}  // namespace lathe::cpu
