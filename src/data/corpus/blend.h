#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/sample.h"

namespace lathe {

// Deals an endless run of samples to members in proportion to their weights, with no table of the order.
// After any number of samples, each member's count is within log2(members) of its share; after a multiple of
// the weights' sum, it is exact.
class Blend {
 public:
  // Each is above zero.
  explicit Blend(const std::vector<int64_t>& weights);

  struct SamplingParams {
    size_t member = 0;
    int64_t count = 0;  // of the earlier samples that went to it
  };
  SamplingParams at(int64_t sample) const;

 private:
  std::vector<int64_t> sums_{0};  // of the weights before each member
};

}  // namespace lathe
