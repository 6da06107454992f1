#pragma once

#include <functional>
#include <vector>

#include "graph/parameter.h"

namespace lathe {

// Where the elements of a tensor rank's part lie in the whole parameter. Both are counted row by row, and
// they are in the same order, so a range of the whole is one range of the part.
class PartMap {
 public:
  // A parameter that is not split is its own part.
  explicit PartMap(const Parameter& parameter);
  // The part holds these stripes of every `period` elements.
  PartMap(int64_t period, std::vector<Stripe> stripes);

  int64_t period() const { return period_; }
  const std::vector<Stripe>& stripes() const { return stripes_; }

  // How many of the part's elements come before element `whole` of the whole.
  int64_t count_below(int64_t whole) const;

  // `count` elements that are consecutive in both.
  using Run = std::function<void(int64_t own, int64_t whole, int64_t count)>;
  // Over elements [begin, end) of the part.
  void each_run(int64_t begin, int64_t end, const Run& run) const;

 private:
  int64_t period_;
  std::vector<Stripe> stripes_;
};

// The stripes that a parameter has of a whole one's piece, counted from the piece's own corner.
std::vector<Stripe> stripes_within(const TensorPart& part, const Piece& whole);

}  // namespace lathe
