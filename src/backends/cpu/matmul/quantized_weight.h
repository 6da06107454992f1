#pragma once

#include "backends/cpu/context.h"
#include "backends/cpu/matmul/quantized_kernels.h"

namespace lathe::cpu {

// The same for every instruction set. One packed copy serves forward and backward.
constexpr int64_t packed_quantized_bytes(int64_t rows, int64_t cols, DType type) {
  return plain_bytes(round_up(rows, kWidestQuantizedPanel), cols, type);
}

// An int8 or int4 weight in either layout, seen as panels. Calls use the scratch of `thread`.
class QuantizedWeight {
 public:
  QuantizedWeight(Context& c, const Tensor& weight);

  const void* panel(int64_t index, int thread) const;
  // Fills a panel from its rows of `source`, a plain floating-point weight.
  void encode_panel(int64_t index, const Tensor& source, int thread) const;
  void dequantize_row(int64_t row, float* values, int thread) const;

  const QuantizedKernels& kernels;
  const int64_t panel_width, panels, blocks, panel_bytes;

 private:
  enum class Direction : uint8_t { pack, unpack };

  char* packed_panel(int64_t index) const { return static_cast<char*>(weight_.data) + index * panel_bytes; }
  int64_t rows_in(int64_t index) const { return std::min(panel_width, weight_.rows - index * panel_width); }
  void move_row(Direction direction, const BlockMatrix& plain, int64_t row, char* panel, int64_t lane) const;

  Context& c_;
  Tensor weight_;
};

}  // namespace lathe::cpu
