#pragma once

#include "backends/cpu/context.h"
#include "backends/cpu/matmul/block_kernels.h"
#include "quant/row_formats.h"

namespace lathe::cpu {

// The size of a packed weight of type DType::blocks. One copy serves forward and backward.
int64_t packed_block_bytes(const VectorKernels& simd, const RowFormats& formats, int64_t cols);

// One segment of a weight of type DType::blocks. In the packed layout, a format that has integer kernels is
// in panels. Any other is in its own bytes, and is unpacked to f32 for each use. Rows count from the weight's
// first.
class BlockSegment {
 public:
  // The one that has `row`.
  BlockSegment(const VectorKernels& simd, const Tensor& weight, int64_t row);

  // The rows that decode() and pack() take at a time, counted from the segment's first.
  int64_t panel_width() const { return kernels ? kernels->panel_width : kSegmentRowMultiple; }
  int64_t panel_bytes() const { return panel_width() * row_bytes_; }
  char* panel(int64_t row) const { return data_ + (row - first_row) * row_bytes_; }

  // Fills the panel that starts at `row`, from `count` rows in the format's own bytes.
  void pack(int64_t row, int64_t count, const void* blocks) const;
  // Columns [col, col + cols) of the panel that starts at `row`, transposed. Both are multiples of 32. It may
  // write as far as the panel's width. A segment with a column order must be asked for whole rows.
  void decode(int64_t row, int64_t count, int64_t col, int64_t cols, float* to, int64_t to_row) const;
  void unpack(int64_t row, float* values) const;
  // For `kernels`. Chunks are `stride` apart.
  void quantize_inputs(const float* x, InputChunk* to, int64_t stride) const;

  const BlockKernels* kernels = nullptr;  // if it is in panels
  int64_t first_row = 0, rows = 0;

 private:
  // Without `kernels`: whole blocks of a row, in the order in which they are held.
  void unpack_part(int64_t row, int64_t col, int64_t cols, float* values) const;

  const VectorKernels& simd_;
  const BlockKernelSet& set_;
  const BlockFormat* format_ = nullptr;
  const int32_t* order_ = nullptr;
  char* data_;
  int64_t cols_, row_bytes_ = 0;
};

}  // namespace lathe::cpu
