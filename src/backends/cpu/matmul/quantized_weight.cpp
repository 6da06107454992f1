#include "backends/cpu/matmul/quantized_weight.h"

#include <cstring>

namespace lathe::cpu {

QuantizedWeight::QuantizedWeight(Context& c, const Tensor& weight)
    : kernels(quantized_kernels(c.simd)),
      panel_width(kernels.panel_width),
      panels(ceil_div(weight.rows, panel_width)),
      blocks(weight.cols / kBlockWidth),
      panel_bytes(plain_bytes(panel_width, weight.cols, weight.dtype)),
      c_(c),
      weight_(weight) {}

const void* QuantizedWeight::panel(int64_t index, int thread) const {
  if (weight_.layout != Layout::plain) return packed_panel(index);
  auto* panel = reinterpret_cast<char*>(c_.scratch(thread, panel_bytes / 4));
  if (rows_in(index) < panel_width) std::memset(panel, 0, panel_bytes);
  for (int64_t lane = 0; lane < rows_in(index); ++lane)
    move_row(Direction::pack, BlockMatrix(weight_), index * panel_width + lane, panel, lane);
  return panel;
}

void QuantizedWeight::encode_panel(int64_t index, const Tensor& source, int thread) const {
  // A tile and its transpose stay in L1.
  constexpr int64_t kTileCols = 4 * kBlockWidth;
  const int64_t tile_size = panel_width * kTileCols, first_row = index * panel_width, rows = rows_in(index);
  const bool plain = weight_.layout == Layout::plain;
  float* tile = c_.scratch(thread, 2 * tile_size + panel_bytes / 4);
  float* transposed = tile + tile_size;
  char* panel = plain ? reinterpret_cast<char*>(transposed + tile_size) : packed_panel(index);
  std::fill(tile + rows * kTileCols, transposed, 0.0f);
  for (int64_t col = 0; col < weight_.cols; col += kTileCols) {
    const int64_t cols = std::min(kTileCols, weight_.cols - col);
    for (int64_t i = 0; i < rows; ++i)
      c_.simd.widen(source.address(first_row + i, col), source.dtype, cols, tile + i * kTileCols);
    c_.simd.transpose(tile, kTileCols, panel_width, cols, transposed, panel_width);
    kernels.encode(weight_.dtype, transposed, cols / kBlockWidth,
                   panel + plain_bytes(panel_width, col, weight_.dtype));
  }
  for (int64_t lane = 0; plain && lane < rows; ++lane)
    move_row(Direction::unpack, BlockMatrix(weight_), first_row + lane, panel, lane);
}

void QuantizedWeight::dequantize_row(int64_t row, float* values, int thread) const {
  if (weight_.layout == Layout::plain) return decode_row(BlockMatrix(weight_), row, values);
  const BlockMatrix one(Tensor::dense(c_.scratch(thread, weight_.cols), 1, weight_.cols, weight_.dtype));
  move_row(Direction::unpack, one, 0, packed_panel(row / panel_width), row % panel_width);
  decode_row(one, 0, values);
}

void QuantizedWeight::move_row(Direction direction, const BlockMatrix& plain, int64_t row, char* panel,
                               int64_t lane) const {
  const auto move = [direction](void* in_plain, void* in_panel, auto flipped_bits) {
    decltype(flipped_bits) value;
    std::memcpy(&value, direction == Direction::pack ? in_plain : in_panel, sizeof value);
    value ^= flipped_bits;
    std::memcpy(direction == Direction::pack ? in_panel : in_plain, &value, sizeof value);
  };
  // Plain int4 codes already have their offset.
  const uint32_t offsets = plain.type == DType::int8 ? 0x80808080 : 0;
  for (int64_t block = 0; block < blocks; ++block) {
    move(&plain.scale(row, block), panel + 2 * lane, uint16_t{0});
    panel += 2 * panel_width;
    for (int64_t byte = 0; byte < code_bytes(plain.type); byte += 4, panel += 4 * panel_width)
      move(plain.codes(row, block) + byte, panel + 4 * lane, offsets);
  }
}

}  // namespace lathe::cpu
