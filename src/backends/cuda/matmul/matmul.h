#pragma once

#include <algorithm>
#include <memory>

#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {

// cuBLASLt's fast 16-bit kernels need every width and stride to be a multiple of this.
constexpr int64_t kFastMultiple = 8;

// Rows of logits are padded, so that each starts on a cache line in any type. Nothing reads the padding.
constexpr int64_t padded_stride(int64_t vocabulary) { return round_up(vocabulary, 64); }

// How many rows of logits a fused loss takes at a time. Each chunk reads and writes all of the head's
// gradient, which takes thousands of rows to hide behind the matmul.
inline int64_t logit_chunk_rows(int64_t rows, int64_t row_bytes, const Device& device) {
  const int64_t affordable = device.memory_bytes / 24 / row_bytes;
  return std::min(rows, std::clamp<int64_t>(affordable / 256 * 256, 256, 8192));
}

// The three matmuls of a linear op. In each, `a` has a row for every token.
enum class MatmulKind : uint8_t {
  forward,  // out = a * b^T
  dgrad,    // out = a * b
  wgrad,    // out = a^T * b
};

// `a` and `b` have one type, unless `b` is an int8 or int4 weight; `out` has a's type or f32. Accumulation is
// in f32.
struct MatmulArgs {
  MatmulKind kind;
  Tensor a, b, out;
  Write write = Write::replace;
  void* workspace = nullptr;  // dequantize_workspace_bytes()
  Tensor bias;                // optional, in out's type
  Tensor a_scale, b_scale;    // of FP8 operands
};

// FP8 operands come already transposed, so that every kind is out = a * b^T. `out` is bf16 or f32.
inline MatmulArgs fp8_matmul_args(MatmulKind kind, const Tensor& a, const Tensor& a_scale, const Tensor& b,
                                  const Tensor& b_scale, const Tensor& out, Write write = Write::replace) {
  return {.kind = kind, .a = a, .b = b, .out = out, .write = write, .a_scale = a_scale, .b_scale = b_scale};
}

void matmul(const MatmulArgs& args, Context& c);

// cuBLASLt's handle, and the algorithms chosen so far.
std::shared_ptr<CublasLt> open_cublaslt();

}  // namespace lathe::cuda
