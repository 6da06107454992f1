#pragma once

#include <compare>
#include <vector>

#include "core/tensor.h"
#include "quant/block_format.h"

// Weights of type DType::blocks. Such a weight is frozen, and serves wherever an int8 or int4 one does, with
// the freedoms that blocks.h lists. Its width is a multiple of 32, and a block of x is as wide as one of the
// weight's.
namespace lathe {

// Rows of a weight that are in one format, such as V's in a fused QKV.
struct Segment {
  const BlockFormat* format = nullptr;
  int64_t row = 0, rows = 0;
  // If it is not negative, the weight's column order of this index says which column each element of a row
  // is.
  int32_t order = -1;

  // NOLINTNEXTLINE(modernize-use-nullptr): it means the 0 that an ordering is compared with
  auto operator<=>(const Segment&) const = default;
};

// In every layout, a weight starts with its column orders, each of which has an int32 for each column. The
// plain layout goes on with each segment's rows, in their format's own bytes. Each of these parts is aligned.
//
// A plain weight may lack rows. DeriveOp then writes only those that it has. Where the copy is packed, they
// must start at a multiple of kSegmentRowMultiple within the copy's segment, and end at one or with the
// segment.
struct RowFormats {
  std::vector<Segment> segments;

  // A copy that lasts as long as the process. Equal lists give the same pointer.
  static const RowFormats* of(const std::vector<Segment>& segments);

  const Segment& segment_of(int64_t row) const;
  // Where a column order starts, and where they all end.
  static int64_t order_offset(int64_t order, int64_t cols) { return order * round_up(4 * cols, kAlignment); }
  int64_t orders_end(int64_t cols) const;
  // Where a row starts in the plain layout.
  int64_t plain_offset(int64_t row, int64_t cols) const;
  int64_t plain_bytes(int64_t cols) const;

  static constexpr int64_t kAlignment = 256;
};

constexpr int64_t kSegmentRowMultiple = 32;

// These point into the weight's own memory. The order is null if the segment has none.
const int32_t* column_order(const Tensor& weight, const Segment& segment);
uint8_t* plain_row(const Tensor& weight, int64_t row);

}  // namespace lathe
