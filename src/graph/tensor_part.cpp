#include "graph/tensor_part.h"

#include <algorithm>
#include <cstddef>

namespace lathe {

int64_t held_below(const Stripes& stripes, int64_t index) {
  int64_t count = 0;
  for (const Stripe& stripe : stripes) count += std::clamp<int64_t>(index - stripe.first, 0, stripe.count);
  return count;
}

Stripes shifted(Stripes stripes, int64_t by) {
  for (Stripe& stripe : stripes) stripe.first += by;
  return stripes;
}

Stripes scaled(Stripes stripes, int64_t by) {
  for (Stripe& stripe : stripes) stripe = {stripe.first * by, stripe.count * by, stripe.sharers};
  return stripes;
}

Stripes clipped(const Stripes& stripes, int64_t first, int64_t count) {
  Stripes inside;
  for (const Stripe& stripe : stripes) {
    const int64_t begin = std::max(stripe.first, first), end = std::min(stripe.end(), first + count);
    if (begin < end) inside.push_back({begin, end - begin, stripe.sharers});
  }
  return inside;
}

Stripes united(Stripes a, const Stripes& b) {
  a.insert(a.end(), b.begin(), b.end());
  std::ranges::sort(a, {}, &Stripe::first);
  Stripes all;
  for (const Stripe& stripe : a) {
    if (all.empty() || all.back().end() < stripe.first || all.back().sharers != stripe.sharers) {
      all.push_back(stripe);
    } else {
      all.back().count = std::max(all.back().end(), stripe.end()) - all.back().first;
    }
  }
  return all;
}

Stripes repeated(const Stripes& stripes, int64_t times, int64_t step) {
  Stripes all;
  for (int64_t i = 0; i < times; ++i) all = united(std::move(all), shifted(stripes, i * step));
  return all;
}

Parameter make_part(const Parameter& whole, TensorPart::Axis axis, Stripes stripes) {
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

bool has_parts(const std::vector<Parameter>& parameters) {
  return std::ranges::any_of(parameters,
                             [](const Parameter& parameter) { return parameter.part.has_value(); });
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
