// The integer kernels of the block formats, on every instruction set and on an emulation of VNNI.
#include "backends/cpu/matmul/block_kernels.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "backends/cpu/backend.h"
#include "core/tensor.h"
#include "support/random_blocks.h"

namespace lathe::cpu {

namespace sixteen_lanes {
extern const BlockKernelSet kBlockKernels;
}

namespace {

std::vector<const BlockKernelSet*> block_kernel_sets() {
  std::vector<const BlockKernelSet*> sets{&sixteen_lanes::kBlockKernels};
  for (const VectorKernels* simd : instruction_sets()) sets.push_back(&block_kernels(*simd));
  return sets;
}

// Three rows of a weight: one at random, and two of the extreme codes.
struct TestPanel {
  static constexpr int64_t kRows = 3;

  const BlockKernels& kernels;
  int64_t cols;
  std::vector<float> values;
  std::vector<char> panel;

  TestPanel(const BlockKernels& kernels, const BlockFormat& format)
      : kernels(kernels),
        cols(format.width == 256 ? 512 : 288),
        values(kRows * cols),
        panel(kernels.panel_width * cols / format.width * kernels.block_bytes) {
    std::string blocks = random_blocks(format, kRows * cols, 7);
    for (int64_t i = format.row_bytes(cols); i < std::ssize(blocks); ++i) {
      const int64_t at = i % format.bytes, row = i / format.row_bytes(cols);
      const int flip = format.type == BlockType::q8_0 ? 0x80 : 0;
      const int first = format.type == BlockType::q6_k                                   ? 0
                        : format.bytes == 34 || format.bytes == 22 || format.bytes <= 18 ? 2
                                                                                         : 4;
      if (at >= first && at < 208) blocks[i] = static_cast<char>((row == 1 ? 0 : 255) ^ flip);
    }
    format.unpack(blocks.data(), kRows * cols, values.data());
    kernels.pack(blocks.data(), kRows, cols, panel.data());
  }

  std::vector<float> times(const float* x, int64_t m) const {
    std::vector<InputChunk> inputs(m * ceil_div(cols, kChunkWidth));
    for (int64_t r = 0; r < m; ++r) kernels.quantize_inputs(x + r * cols, cols, &inputs[r], m);
    std::vector<float> y(m * kRows);
    kernels.matmul({inputs.data(), m, panel.data(), cols, y.data(), kRows, m, kRows});
    return y;
  }
};

template <class Check>
void for_each_panel(Check check) {
  for (const BlockKernelSet* set : block_kernel_sets()) {
    for (const BlockFormat& format : block_formats()) {
      SCOPED_TRACE(format.name);
      if (const BlockKernels* kernels = set->of(format.type)) check(TestPanel(*kernels, format), format);
    }
  }
}

TEST(BlockKernels, DecodeGivesTheTablesValues) {
  for_each_panel([](const TestPanel& p, const BlockFormat&) {
    const int64_t width = p.kernels.panel_width, first = 96;
    std::vector<float> decoded(p.cols * width);
    p.kernels.decode(p.panel.data(), first, p.cols - first, decoded.data(), width);
    for (int64_t row = 0; row < width; ++row) {
      for (int64_t col = first; col < p.cols; ++col)
        ASSERT_EQ(decoded[(col - first) * width + row], row < p.kRows ? p.values[row * p.cols + col] : 0);
    }
  });
}

// The first two rows of x give the largest sums, which 16 bits must hold, and are exact in int8.
TEST(BlockKernels, ErrOnlyByRoundingInputsAndTreatRowsAlike) {
  constexpr int64_t kBatch = 7;
  for_each_panel([](const TestPanel& p, const BlockFormat& format) {
    std::vector<float> x(kBatch * p.cols);
    fill_normal(x.data(), 0, std::ssize(x), 1, 1);
    std::fill_n(x.begin(), p.cols, 127.0f);
    std::fill_n(x.begin() + p.cols, p.cols, -127.0f);
    const std::vector<float> y = p.times(x.data(), kBatch);
    for (int64_t i = 0; i < std::ssize(y); ++i) {
      const float *inputs = &x[i / p.kRows * p.cols], *weights = &p.values[i % p.kRows * p.cols];
      double sum = 0, bound = 0;
      for (int64_t block = 0; block < p.cols; block += format.width) {
        double largest = 0, magnitudes = 0;
        for (int64_t j = block; j < block + format.width; ++j) {
          sum += double{inputs[j]} * weights[j];
          largest = std::max<double>(largest, std::abs(inputs[j]));
          magnitudes += std::abs(weights[j]);
        }
        bound += largest * (magnitudes * (i < 2 * p.kRows ? 0 : 1. / 254) + (magnitudes + 1) * 0x1p-20);
      }
      EXPECT_NEAR(y[i], sum, bound) << i;
    }
    for (int64_t m = 1; m < kBatch; ++m) {
      const std::vector<float> part = p.times(&x[(kBatch - m) * p.cols], m);
      EXPECT_TRUE(std::equal(part.rbegin(), part.rend(), y.rbegin())) << m << " rows";
    }
  });
}

TEST(BlockKernels, InputsThatAreNotFiniteGiveNan) {
  for_each_panel([](const TestPanel& p, const BlockFormat&) {
    for (const float fault : {NAN, INFINITY}) {
      std::vector<float> x(p.cols, 1);
      x[37] = fault;
      EXPECT_TRUE(std::isnan(p.times(x.data(), 1)[0]));
    }
  });
}

TEST(BlockKernels, UnpackEveryFp8Code) {
  const BlockFormat& format = block_format(BlockType::fp8);
  std::string blocks = random_blocks(format, 256, 1);
  for (int code = 0; code < 256; ++code)
    blocks[code / 32 * format.bytes + 4 + code % 32] = static_cast<char>(code);
  std::vector<float> expected(256), actual(256);
  format.unpack(blocks.data(), 256, expected.data());
  for (const BlockKernelSet* set : block_kernel_sets()) {
    set->unpack_fp8(blocks.data(), 256, actual.data());
    for (int code = 0; code < 256; ++code)
      EXPECT_TRUE(code % 128 == 127 ? std::isnan(actual[code]) : actual[code] == expected[code]) << code;
  }
}

}  // namespace
}  // namespace lathe::cpu
