#include "data/corpus/blend.h"

namespace lathe {

Blend::Blend(const std::vector<int64_t>& weights) {
  for (const int64_t weight : weights) sums_.push_back(sums_.back() + weight);
}

Blend::Choice Blend::at(int64_t sample) const {
  // A binary search over the members. Of the first n samples in a range, the left half gets n times its share
  // of the weight, rounded.
  size_t first = 0, last = sums_.size() - 1;
  while (last - first > 1) {
    const size_t middle = (first + last) / 2;
    const __int128_t left = sums_[middle] - sums_[first], both = sums_[last] - sums_[first];
    const auto left_of = [&](int64_t n) { return static_cast<int64_t>((n * left + both / 2) / both); };
    const int64_t went_left = left_of(sample);
    if (left_of(sample + 1) > went_left) {
      last = middle;
      sample = went_left;
    } else {
      first = middle;
      sample -= went_left;
    }
  }
  return {first, sample};
}

}  // namespace lathe
