// The int8 and int4 kernels, on every instruction set and on an emulation of VNNI.
#include "backends/cpu/matmul/quantized_kernels.h"

#include <gtest/gtest.h>

#include <cmath>

#include "backends/cpu/backend.h"
#include "core/random.h"

namespace lathe::cpu {

namespace sixteen_lanes {
extern const QuantizedKernels kQuantizedKernels;
}

namespace {

// The first two rows of x, and of the weight, give the largest sums that codes can.
void expect_tiles_match_rows(const QuantizedKernels& kernels, DType type, int64_t rows, int64_t blocks) {
  const int64_t k = blocks * kBlockWidth, width = kernels.panel_width, cols = width - 3;
  std::vector<float> x(rows * k), weight(k * width);
  fill_normal(x.data(), 0, rows * k, 1, 1);
  fill_normal(weight.data(), 0, k * width, 2, 0.1f);
  for (int64_t i = 0; i < k; ++i) {
    x[i] = weight[i * width] = 1;
    x[k + i] = -1;
    weight[i * width + 1] = i % 4 < 2 ? -1 : 1;
  }
  x[2 * k + 1] = NAN;
  std::vector<char> panel(plain_bytes(width, k, type));
  kernels.encode(type, weight.data(), blocks, panel.data());

  std::vector<InputBlock> inputs(rows * blocks);
  std::vector<float> by_rows(rows * width, -1), by_tiles = by_rows;
  kernels.quantize_inputs(type, x.data(), rows * blocks, inputs.data());
  kernels.matmul({type, inputs.data(), panel.data(), blocks, by_rows.data(), width, rows, cols});

  const int64_t count = ceil_div(rows, kInputTileRows);
  std::vector<char> memory(count * kInputTileRows * blocks * tile_input_bytes(type));
  const InputTiles tiles{type, memory.data(), count, blocks};
  for (int64_t row = 0; row < rows; row += kInputTileRows)
    kernels.quantize_tile(&x[row * k], k, std::min(kInputTileRows, rows - row), tiles, row / kInputTileRows);
  kernels.matmul_tiles({tiles, 0, panel.data(), by_tiles.data(), width, kInputTileRows, cols});
  kernels.matmul_tiles(
      {tiles, 1, panel.data(), &by_tiles[kInputTileRows * width], width, rows - kInputTileRows, cols});

  EXPECT_NEAR(by_tiles[0], k, k * 0x1p-10);  // the scale is an f16
  for (int64_t i = 0; i < rows * width; ++i) {
    ASSERT_TRUE(i / width == 2 && i % width < cols ? std::isnan(by_tiles[i]) : by_tiles[i] == by_rows[i])
        << name_of(type) << ", a panel of " << width << ", " << blocks << " blocks, element " << i;
  }
}

TEST(QuantizedKernels, TilesGiveTheBitsOfSingleRows) {
  std::vector<const QuantizedKernels*> sets{&sixteen_lanes::kQuantizedKernels};
  for (const VectorKernels* simd : instruction_sets()) sets.push_back(&quantized_kernels(*simd));
  for (const QuantizedKernels* kernels : sets) {
    for (const DType type : {DType::int8, DType::int4}) {
      expect_tiles_match_rows(*kernels, type, kInputTileRows + kMostTiledRows, 1);
      expect_tiles_match_rows(*kernels, type, 13, 67);
    }
  }
}

}  // namespace
}  // namespace lathe::cpu
