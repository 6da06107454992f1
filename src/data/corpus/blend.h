#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace lathe {

// Assigns an endless sequence of samples to datasets (members) in proportion to their weights. No index is
// stored. After any number of samples, each member's count is within log2(members) of its share; after a
// multiple of the weights' sum, it is exact.
class Blend {
 public:
  // Each is above zero.
  explicit Blend(const std::vector<int64_t>& weights);

  struct Choice {
    size_t member = 0;
    int64_t count = 0;  // of the earlier samples that went to it
  };
  Choice at(int64_t sample) const;

 private:
  std::vector<int64_t> sums_{0};  // of the weights before each member
};

}  // namespace lathe
