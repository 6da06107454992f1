#include "backends/cpu/matmul/block_weight.h"

#include <algorithm>
#include <cstring>

namespace lathe::cpu {
namespace {

int64_t held_row_bytes(const BlockFormat& format, const BlockKernels* kernels, int64_t cols) {
  return kernels ? cols / format.width * kernels->block_bytes : format.row_bytes(cols);
}

int64_t packed_segment_bytes(const BlockKernelSet& set, const Segment& segment, int64_t cols) {
  const BlockKernels* kernels = set.of(segment.format->type);
  return round_up(round_up(segment.rows, kernels ? kernels->panel_width : 1) *
                      held_row_bytes(*segment.format, kernels, cols),
                  RowFormats::kAlignment);
}

}  // namespace

int64_t packed_block_bytes(const VectorKernels& simd, const RowFormats& formats, int64_t cols) {
  int64_t bytes = formats.orders_end(cols);
  for (const Segment& segment : formats.segments)
    bytes += packed_segment_bytes(block_kernels(simd), segment, cols);
  return bytes;
}

BlockSegment::BlockSegment(const VectorKernels& simd, const Tensor& weight, int64_t row)
    : simd_(simd), set_(block_kernels(simd)), data_(static_cast<char*>(weight.data)), cols_(weight.cols) {
  const Segment& own = weight.formats->segment_of(row);
  first_row = own.row;
  rows = own.rows;
  format_ = own.format;
  order_ = column_order(weight, own);
  if (weight.layout == Layout::plain) {
    data_ += weight.formats->plain_offset(own.row, cols_);
  } else {
    kernels = set_.of(format_->type);
    data_ += weight.formats->orders_end(cols_);
    for (const Segment* earlier = weight.formats->segments.data(); earlier < &own; ++earlier)
      data_ += packed_segment_bytes(set_, *earlier, cols_);
  }
  row_bytes_ = held_row_bytes(*format_, kernels, cols_);
}

void BlockSegment::pack(int64_t row, int64_t count, const void* blocks) const {
  if (kernels) return kernels->pack(blocks, count, cols_, panel(row));
  std::memcpy(panel(row), blocks, count * row_bytes_);
}

void BlockSegment::unpack_part(int64_t row, int64_t col, int64_t cols, float* values) const {
  const char* from = panel(row) + format_->row_bytes(col);
  switch (format_->type) {
    case BlockType::fp8: return set_.unpack_fp8(from, cols, values);
    case BlockType::f16: return simd_.widen(from, DType::f16, cols, values);
    case BlockType::bf16: return simd_.widen(from, DType::bf16, cols, values);
    default: return format_->unpack(from, cols, values);
  }
}

void BlockSegment::decode(int64_t row, int64_t count, int64_t col, int64_t cols, float* to,
                          int64_t to_row) const {
  if (kernels && !order_) return kernels->decode(panel(row), col, cols, to, to_row);
  alignas(64) float tile[kSegmentRowMultiple * kChunkWidth];
  for (int64_t at = col, end = col + cols; at < end;) {
    // Whole blocks, of which the part from `at` on is wanted.
    const int64_t first = at / format_->width * format_->width;
    const int64_t stop = std::min(first + kChunkWidth, end), held = round_up(stop - first, format_->width);
    if (kernels) {
      kernels->decode(panel(row), at, stop - at, tile, kSegmentRowMultiple);
      for (int64_t j = at; j < stop; ++j)
        std::copy_n(tile + (j - at) * kSegmentRowMultiple, count, to + order_[j] * to_row);
    } else {
      for (int64_t i = 0; i < count; ++i) unpack_part(row + i, first, held, tile + i * kChunkWidth);
      if (!order_)
        simd_.transpose(tile + (at - first), kChunkWidth, count, stop - at, to + (at - col) * to_row, to_row);
      for (int64_t j = at; order_ && j < stop; ++j) {
        for (int64_t i = 0; i < count; ++i) to[order_[j] * to_row + i] = tile[i * kChunkWidth + j - first];
      }
    }
    at = stop;
  }
}

void BlockSegment::unpack(int64_t row, float* values) const {
  if (!kernels)
    return order_ ? unpack_row(*format_, panel(row), cols_, order_, values)
                  : unpack_part(row, 0, cols_, values);
  const int64_t lane = (row - first_row) % panel_width();
  alignas(64) float tile[32 * kSegmentRowMultiple];
  for (int64_t col = 0; col < cols_; col += 32) {
    kernels->decode(panel(row - lane), col, 32, tile, kSegmentRowMultiple);
    for (int64_t j = 0; j < 32; ++j)
      values[order_ ? order_[col + j] : col + j] = tile[j * kSegmentRowMultiple + lane];
  }
}

void BlockSegment::quantize_inputs(const float* x, InputChunk* to, int64_t stride) const {
  if (!order_) return kernels->quantize_inputs(x, cols_, to, stride);
  float gathered[kChunkWidth];
  for (int64_t col = 0; col < cols_; col += kChunkWidth, to += stride) {
    const int64_t count = std::min(kChunkWidth, cols_ - col);
    for (int64_t j = 0; j < count; ++j) gathered[j] = x[order_[col + j]];
    kernels->quantize_inputs(gathered, count, to, stride);
  }
}

}  // namespace lathe::cpu
