#include "graph/part_map.h"

#include <algorithm>

#include "graph/tensor_part.h"

namespace lathe {

PartMap::PartMap(const Parameter& parameter)
    : period_(parameter.whole().size()), stripes_{Stripe{0, period_}} {
  if (!parameter.part) return;
  const int64_t cols = parameter.whole().cols;
  stripes_ = parameter.part->stripes;
  if (parameter.part->axis == TensorPart::Axis::cols) {
    period_ = cols;
    return;
  }
  for (Stripe& stripe : stripes_) stripe = {stripe.first * cols, stripe.count * cols};
}

PartMap::PartMap(int64_t period, std::vector<Stripe> stripes)
    : period_(period), stripes_(std::move(stripes)) {}

int64_t PartMap::count_below(int64_t whole) const {
  return whole / period_ * held_below(stripes_, period_) + held_below(stripes_, whole % period_);
}

void PartMap::each_run(int64_t begin, int64_t end, const Run& run) const {
  if (begin >= end) return;
  const int64_t in_period = held_below(stripes_, period_);
  for (int64_t repeat = begin / in_period, own = repeat * in_period; own < end; ++repeat) {
    for (const Stripe& stripe : stripes_) {
      const int64_t first = std::max(own, begin), count = std::min(own + stripe.count, end) - first;
      if (count > 0) run(first, repeat * period_ + stripe.first + first - own, count);
      own += stripe.count;
    }
  }
}

std::vector<Stripe> stripes_within(const TensorPart& part, const Piece& whole) {
  const bool by_rows = part.axis == TensorPart::Axis::rows;
  const int64_t corner = by_rows ? whole.row : whole.col;
  return shifted(clipped(part.stripes, corner, by_rows ? whole.rows : whole.cols), -corner);
}

}  // namespace lathe
