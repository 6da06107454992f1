#pragma once

#include <cstdint>

#include "backends/cpu/vector_kernels.h"
#include "quant/block_format.h"

// The microkernels for block formats whose codes are integers. They exist once for each instruction set.
//
// As with int8 and int4, a weight is cut into panels of panel_width rows, and each lane of a vector works on
// a row of its own. simd/block_panels.h describes a panel.
namespace lathe::cpu {

// Columns of activations that are kept together. It is a multiple of every block's width.
constexpr int64_t kChunkWidth = 256;

// Part of a row of activations, quantized to int8 for one format, in blocks as wide as that format's.
struct InputChunk {
  int8_t codes[kChunkWidth];
  float scales[kChunkWidth / 32];
  uint32_t sums[kChunkWidth / 16];  // of codes, in the form that cancels the format's offsets
};

// y[m, n] = x * panel^T, with n up to panel_width. A block's sum is exact, and blocks are added in order, so
// an element's bits do not depend on the other rows or columns.
struct BlockMatmulArgs {
  const InputChunk* x;  // chunk c of row r is x[c * x_stride + r]
  int64_t x_stride;
  const void* panel;
  int64_t cols;
  float* y;
  int64_t y_row;
  int64_t m, n;
};

struct BlockKernels {
  int64_t panel_width;
  int64_t block_bytes;  // of one row's block in a panel

  // Makes a panel of `count` rows in the format's own bytes, and pads it with zeros.
  void (*pack)(const void* rows, int64_t count, int64_t cols, void* panel);
  // `values` is the transpose of some of the panel's columns: [cols, panel_width]. Both counts are multiples
  // of 4.
  void (*decode)(const void* panel, int64_t first_col, int64_t cols, float* values, int64_t values_row);
  void (*quantize_inputs)(const float* x, int64_t cols, InputChunk* to, int64_t stride);
  void (*matmul)(const BlockMatmulArgs&);
};

// Those of one instruction set.
struct BlockKernelSet {
  const BlockKernels* (*of)(BlockType);  // null if the format has none
  // BlockFormat::unpack, for FP8.
  void (*unpack_fp8)(const void* blocks, int64_t count, float* values);
};

const BlockKernelSet& block_kernels(const VectorKernels& simd);

}  // namespace lathe::cpu
