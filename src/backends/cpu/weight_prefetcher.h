#pragma once

#include <unordered_map>

#include "core/tensor.h"

namespace lathe::cpu {

// Decoding is bound by memory bandwidth. So a thread that has finished its part of a matmul prefetches the
// start of its part of the next weight, while it waits for the other threads or for the small ops in between.
class WeightPrefetcher {
 public:
  // A packed weight, as the equal chunks that a matmul of few rows divides among the threads.
  struct Chunks {
    const char* first = nullptr;
    int64_t count = 0, bytes = 0;
  };

  void note(const Tensor& weight, const Chunks& next) { next_[weight.data] = next; }

  Chunks after(const Tensor& weight) const {
    const auto found = next_.find(weight.data);
    return found == next_.end() ? Chunks{} : found->second;
  }

 private:
  std::unordered_map<const void*, Chunks> next_;
};

}  // namespace lathe::cpu
