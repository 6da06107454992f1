#pragma once

#include "backends/cpu/context.h"

namespace lathe::cpu {

// Hands out consecutive matrices from a thread's scratch.
class BumpAllocator {
 public:
  BumpAllocator(Context& c, int thread, int64_t floats) : next_(c.scratch(thread, floats + kSlack)) {}

  Tensor take(int64_t rows, int64_t cols) {
    const Tensor matrix = Tensor::dense(next_, rows, cols);
    next_ += round_up(rows * cols, 16);
    return matrix;
  }

 private:
  static constexpr int64_t kSlack = 16 * 16;  // aligns up to 16 matrices
  float* next_;
};

}  // namespace lathe::cpu
