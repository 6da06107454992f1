#pragma once

#include <unordered_map>

#include "core/tensor.h"

namespace lathe::cpu {

// Decoding is as fast as memory is kept busy. So a thread that has ended its part of a product, and waits
// for the others or for the small ops that follow, fetches the start of its part of the next.
class Lookahead {
 public:
  // A packed weight, as the equal pieces that a product of few rows deals out.
  struct Pieces {
    const char* first = nullptr;
    int64_t count = 0, bytes = 0;
  };

  void note(const Tensor& weight, const Pieces& next) { next_[weight.data] = next; }

  Pieces after(const Tensor& weight) const {
    const auto found = next_.find(weight.data);
    return found == next_.end() ? Pieces{} : found->second;
  }

 private:
  std::unordered_map<const void*, Pieces> next_;
};

}  // namespace lathe::cpu
