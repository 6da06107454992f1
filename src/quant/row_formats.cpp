#include "quant/row_formats.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "core/error.h"

namespace lathe {
namespace {

int64_t aligned_bytes(const Segment& segment, int64_t cols) {
  return round_up(segment.rows * segment.format->row_bytes(cols), RowFormats::kAlignment);
}

}  // namespace

const RowFormats* RowFormats::of(const std::vector<Segment>& segments) {
  static std::mutex mutex;
  static std::map<std::vector<Segment>, RowFormats> known;
  const std::lock_guard lock(mutex);
  return &known.try_emplace(segments, RowFormats{segments}).first->second;
}

const Segment& RowFormats::segment_of(int64_t row) const {
  for (const Segment& segment : segments) {
    if (row >= segment.row && row < segment.row + segment.rows) return segment;
  }
  fail("a weight in blocks has no row {}", row);
}

int64_t RowFormats::orders_end(int64_t cols) const {
  return order_offset(std::ranges::count_if(segments, [](const Segment& s) { return s.order >= 0; }), cols);
}

int64_t RowFormats::plain_offset(int64_t row, int64_t cols) const {
  const Segment& own = segment_of(row);
  int64_t offset = orders_end(cols) + (row - own.row) * own.format->row_bytes(cols);
  for (const Segment* earlier = segments.data(); earlier < &own; ++earlier)
    offset += aligned_bytes(*earlier, cols);
  return offset;
}

int64_t RowFormats::plain_bytes(int64_t cols) const {
  return plain_offset(segments.back().row, cols) + aligned_bytes(segments.back(), cols);
}

const int32_t* column_order(const Tensor& weight, const Segment& segment) {
  if (segment.order < 0) return nullptr;
  return static_cast<const int32_t*>(weight.data) + RowFormats::order_offset(segment.order, weight.cols) / 4;
}

uint8_t* plain_row(const Tensor& weight, int64_t row) {
  return static_cast<uint8_t*>(weight.data) + weight.formats->plain_offset(row, weight.cols);
}

}  // namespace lathe
