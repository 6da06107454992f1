#pragma once

#include <memory>

#include "backends/cpu/vector_kernels.h"

namespace lathe::cpu {

// Another way to multiply by the same panels.
class ProductLibrary {
 public:
  virtual ~ProductLibrary() = default;

  // Multiplies as many leading rows as it can, on the calling thread, and returns their count.
  virtual int64_t multiply(const Product& product, int thread) = 0;
};

// Null if oneDNN was not built in or is not installed.
std::unique_ptr<ProductLibrary> open_onednn(const VectorKernels& simd, int threads);

}  // namespace lathe::cpu
