#pragma once

#include <memory>

#include "backends/cpu/vector_kernels.h"

namespace lathe::cpu {

// A library's matmul on the same packed panels.
class MatmulLibrary {
 public:
  virtual ~MatmulLibrary() = default;

  // Multiplies as many leading rows as it can, on the calling thread, and returns their count.
  virtual int64_t matmul(const MatmulArgs& args, int thread) = 0;
};

// Null if oneDNN was not built in or is not installed.
std::unique_ptr<MatmulLibrary> open_onednn(const VectorKernels& simd, int threads);

}  // namespace lathe::cpu
