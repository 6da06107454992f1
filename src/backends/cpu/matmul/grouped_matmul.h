#pragma once

#include "backends/cpu/matmul/matmul.h"

// The matmuls of all the experts of a layer, in one parallel loop.
namespace lathe::cpu {

// A matrix, read by routed row. See ops/experts/route.h.
struct RoutedRows {
  Tensor matrix;
  const int32_t* slots = nullptr;  // null if it holds the routed rows themselves, and not the tokens'
  int32_t top = 1;

  const float* row(int64_t index) const { return matrix.row(slots ? slots[index] / top : index); }
};

// Some routed rows of one expert.
struct ExpertChunk {
  int64_t expert, row, rows;
};

// Cuts each expert's rows evenly into chunks of at most `max_rows`.
std::vector<ExpertChunk> expert_chunks(const Tensor& bounds, int64_t max_rows);

// Runs on each finished block while it is still in cache.
using ExpertEpilogue = std::function<void(int64_t expert, const Block&)>;

// Each routed row of `result` is that of `a` times its expert's part of `weights`, a stack in any form. A
// row's bits depend neither on the other rows nor on the number of threads.
void grouped_matmul(Context& c, const Tensor& result, const RoutedRows& a, const MatmulOperand& weights,
                    const Tensor& bounds, DType compute_dtype, const ExpertEpilogue& epilogue);

}  // namespace lathe::cpu
