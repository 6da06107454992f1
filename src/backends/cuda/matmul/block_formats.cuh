#pragma once

#include "backends/cuda/common/launch.cuh"
#include "quant/block_codecs.h"
#include "quant/row_formats.h"

// How kernels read weights of type DType::blocks, which lie on the device in their formats' own bytes.
namespace lathe::cuda {

// It has a case for each format, so a copy at each use would make kernels large and slow to compile.
__device__ __attribute__((noinline)) inline Floats read_block_pack(BlockType type, const uint8_t* row,
                                                                   uint32_t index) {
  Floats pack;
  codec::weights_at<kPack>(type, row, index, pack.values);
  return pack;
}

// One segment of such a weight.
struct SegmentRows {
  const uint8_t* first = nullptr;
  const int32_t* order = nullptr;
  int64_t row = 0, rows = 0, row_bytes = 0;
  BlockType type = BlockType::f32;

  SegmentRows() = default;
  SegmentRows(const Tensor& weight, const Segment& segment)
      : first(plain_row(weight, segment.row)),
        order(column_order(weight, segment)),
        row(segment.row),
        rows(segment.rows),
        row_bytes(segment.format->row_bytes(weight.cols)),
        type(segment.format->type) {}

  // A pack of row `index` of the weight, in the order in which it is held. Rows are whole packs.
  __device__ Floats read(int64_t index, int64_t col) const {
    return read_block_pack(type, first + (index - row) * row_bytes, static_cast<uint32_t>(col / kPack));
  }
};

}  // namespace lathe::cuda
