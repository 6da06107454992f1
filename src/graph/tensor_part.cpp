#include "graph/tensor_part.h"

#include <algorithm>
#include <cstddef>

namespace lathe {
namespace {

// How many of the stripes' indices lie below `index`.
int64_t held_below(const std::vector<Stripe>& stripes, int64_t index) {
  int64_t count = 0;
  for (const Stripe& stripe : stripes) count += std::clamp<int64_t>(index - stripe.first, 0, stripe.count);
  return count;
}

}  // namespace

Parameter make_part(const Parameter& whole, TensorPart::Axis axis, std::vector<Stripe> stripes) {
  const bool by_rows = axis == TensorPart::Axis::rows;
  Parameter part = whole;
  int64_t& extent = by_rows ? part.rows : part.cols;
  extent = held_below(stripes, extent);
  for (Piece& piece : part.pieces) {
    int64_t &first = by_rows ? piece.row : piece.col, &count = by_rows ? piece.rows : piece.cols;
    const int64_t own_first = held_below(stripes, first),
                  own = held_below(stripes, first + count) - own_first;
    piece.experts = piece.experts * own / count;
    piece.shape.clear();
    first = own_first;
    count = own;
  }
  part.part = TensorPart{std::make_shared<const Parameter>(whole), axis, std::move(stripes)};
  return part;
}

void take_part(const Parameter& parameter, const void* whole, void* to, int64_t element_bytes) {
  const auto* from = static_cast<const std::byte*>(whole);
  auto* next = static_cast<std::byte*>(to);
  const int64_t row_bytes = parameter.whole().cols * element_bytes;
  if (!parameter.part) {
    std::copy_n(from, parameter.rows * row_bytes, next);
    return;
  }
  const bool by_rows = parameter.part->axis == TensorPart::Axis::rows;
  const int64_t unit = by_rows ? row_bytes : element_bytes;
  for (int64_t row = 0; row < (by_rows ? 1 : parameter.rows); ++row) {
    for (const Stripe& stripe : parameter.part->stripes)
      next = std::copy_n(from + row * row_bytes + stripe.first * unit, stripe.count * unit, next);
  }
}

}  // namespace lathe
