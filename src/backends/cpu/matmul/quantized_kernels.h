#pragma once

#include <cstdint>

#include "backends/cpu/vector_kernels.h"
#include "quant/blocks.h"

// The microkernels for int8 and int4 weights, which exist once for each instruction set.
//
// A packed weight [out, in] is cut into panels of panel_width rows, the last padded with zeros. A panel is a
// sequence of blocks. Each holds the f16 scale of every row, then the first 32-bit word of every row's codes,
// then the second, and so on. So each lane of a vector works on a row of its own, no sum crosses lanes, and a
// matmul reads memory from start to end.
namespace lathe::cpu {

// The widest panel of any instruction set.
constexpr int64_t kWidestQuantizedPanel = 32;

// Integer dot-product instructions need one operand unsigned, so a panel holds each code plus this.
static constexpr int32_t code_offset(DType type) { return type == DType::int8 ? 128 : 8; }

// A block of activations, quantized to int8 for one type of weight.
struct InputBlock {
  int8_t codes[kBlockWidth];
  float scale;
  int32_t correction;  // cancels code_offset() in a dot product
};

// y[m, n] = x[m, blocks] * panel^T, with n up to panel_width. A block's sum is exact, and blocks are added in
// order, so an element's bits do not depend on the other rows or columns.
struct QuantizedMatmulArgs {
  DType type;
  const InputBlock* x;
  const void* panel;
  int64_t blocks;
  float* y;
  int64_t y_row;
  int64_t m, n;
};

// For many rows, activations are quantized in tiles of this many, in a layout that is the kernels' own.
constexpr int64_t kInputTileRows = 6;
constexpr int64_t kMostTiledRows = 32 * kInputTileRows;  // in one call

// The most that one block of one row takes in a tile.
static constexpr size_t tile_input_bytes(DType type) { return type == DType::int8 ? 68 : sizeof(InputBlock); }

struct InputTiles {
  DType type;  // of the weight
  void* data;
  int64_t tiles, blocks;
};

// As QuantizedMatmulArgs, and with the same bits, for `m` rows that start with `first_tile`.
struct TiledMatmulArgs {
  InputTiles x;
  int64_t first_tile;
  const void* panel;
  float* y;
  int64_t y_row;
  int64_t m, n;
};

struct QuantizedKernels {
  int64_t panel_width;
  bool prefers_tiles;  // for many rows. Portable code gains nothing by them.

  void (*quantize_inputs)(DType, const float* x, int64_t blocks, InputBlock* to);
  void (*matmul)(const QuantizedMatmulArgs&);
  // Fills one tile from up to kInputTileRows rows.
  void (*quantize_tile)(const float* x, int64_t x_row, int64_t rows, const InputTiles& to, int64_t tile);
  void (*matmul_tiles)(const TiledMatmulArgs&);
  // `values` is the transpose of the panel: [blocks * kBlockWidth, panel_width].
  void (*encode)(DType, const float* values, int64_t blocks, void* panel);
  void (*decode)(DType, const void* panel, int64_t blocks, float* values, int64_t values_row);
};

// The kernels that go with an instruction set.
const QuantizedKernels& quantized_kernels(const VectorKernels& simd);

}  // namespace lathe::cpu
