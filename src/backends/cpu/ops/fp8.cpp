// FP8 for checking programs, not for speed: the codes are dequantized and multiplied in f32.
#include <array>
#include <cmath>

#include "backends/cpu/matmul/matmul.h"
#include "backends/cpu/ops/kernels.h"
#include "backends/cpu/ops/lora.h"

namespace lathe::cpu {
namespace {

// A task's part of a transpose is then whole cache lines.
constexpr int64_t kCastRows = 64;

// Calls f(row, col, value rounded to bf16) for rows [begin, end).
template <class Function>
void each_rounded(const Tensor& x, int64_t begin, int64_t end, float* scratch, Function f) {
  for (int64_t row = begin; row < end; ++row) {
    convert(scratch, DType::f32, x.address(row, 0), x.dtype, x.cols);
    for (int64_t col = 0; col < x.cols; ++col) f(row, col, bf16_to_float(float_to_bf16(scratch[col])));
  }
}

struct Scaled {
  Tensor codes, scale;
};

Tensor dequantize(Context& c, const Scaled& from, float* memory) {
  std::array<float, 256> values{};
  for (int code = 0; code < 256; ++code)
    values[code] = fp8_to_float(from.codes.dtype, code) * *from.scale.row(0);
  const Tensor wide = Tensor::dense(memory, from.codes.rows, from.codes.cols);
  c.for_rows(wide, [&](int64_t row) {
    const uint8_t* codes = from.codes.row<uint8_t>(row);
    std::transform(codes, codes + wide.cols, wide.row(row), [&](uint8_t code) { return values[code]; });
  });
  return wide;
}

int64_t dequantized_bytes(const Tensor& a, const Tensor& b) { return 4 * (a.size() + b.size()); }

// result (+)= a * b^T
void fp8_matmul(Context& c, const Tensor& result, const Scaled& a, const Scaled& b, bool accumulate) {
  const Tensor left = dequantize(c, a, c.workspace), right = dequantize(c, b, left.row(left.rows));
  matmul(c, result, {left}, {right, true}, {DType::f32, accumulate});
}

// task(block, thread), for a few whole rows at a time.
template <class Task>
void for_strips(Context& c, const Tensor& matrix, const Task& task) {
  c.for_ranges(matrix.rows, kCastRows, [&](int64_t begin, int64_t end, int thread) {
    task(Block{begin, end - begin, 0, matrix.cols}, thread);
  });
}

// The gradients of the bias and of LoRA's matrices are the plain op's.
Args<LinearBackwardOp> without_large_matmuls(Args<LinearBackwardOp> t) {
  t.weight = t.dx = t.d_weight = {};
  return t;
}

Tensor low_gradient_in(void* memory, const Args<LinearBackwardOp>& t) {
  return {memory, t.dy.rows, t.lora_a.rows, padded_stride(t.lora_a.rows)};
}

}  // namespace

void run(const Fp8CastOp&, const Args<Fp8CastOp>& t, Context& c) {
  const DType format = format_of(t.y);
  float* amaxes = c.scratch(0, t.x.cols + c.thread_count()) + t.x.cols;
  std::fill_n(amaxes, c.thread_count(), 0.0f);
  for_strips(c, t.x, [&](const Block& strip, int thread) {
    float amax = amaxes[thread];
    each_rounded(t.x, strip.row, strip.row + strip.rows, c.scratch(thread, t.x.cols),
                 [&](int64_t, int64_t, float value) { amax = std::max(amax, std::abs(value)); });
    amaxes[thread] = amax;
  });
  const Fp8Scale scale(format, *std::max_element(amaxes, amaxes + c.thread_count()));
  *t.y.scale.row(0) = scale.to_values;
  for_strips(c, t.x, [&](const Block& strip, int thread) {
    each_rounded(t.x, strip.row, strip.row + strip.rows, c.scratch(thread, t.x.cols),
                 [format, scale, y = t.y](int64_t row, int64_t col, float value) {
                   const uint8_t code = float_to_fp8(format, value * scale.to_codes);
                   if (y.cast) y.cast.row<uint8_t>(row)[col] = code;
                   if (y.transposed) y.transposed.row<uint8_t>(col)[row] = code;
                 });
  });
  for (int64_t col = 0; col < t.y.transposed.rows; ++col)
    std::fill_n(t.y.transposed.row<uint8_t>(col) + t.x.rows, round_up(t.x.rows, kFp8Multiple) - t.x.rows, 0);
}

int64_t workspace(const Fp8LinearOp&, const Args<Fp8LinearOp>& t, const VectorKernels&) {
  return dequantized_bytes(t.x.cast, t.linear.weight);
}

void run(const Fp8LinearOp& op, const Args<Fp8LinearOp>& t, Context& c) {
  const Tensor &y = t.linear.y, &bias = t.linear.bias;
  const Fp8<Tensor> weight = fp8_parts(t.linear.weight);
  if (t.linear.low) project_down(c, op.linear.lora, t.linear);
  fp8_matmul(c, y, {t.x.cast, t.x.scale}, {weight.cast, weight.scale}, false);
  if (bias) c.for_rows(y, [&](int64_t row) { c.simd.add(y.row(row), bias.row(0), y.cols, y.row(row)); });
  for_strips(c, y, [&](const Block& strip, int) { add_lora_output(c, op.linear.lora, t.linear, strip); });
}

int64_t workspace(const Fp8LinearBackwardOp& op, const Args<Fp8LinearBackwardOp>& t,
                  const VectorKernels& simd) {
  return std::max({workspace(op.linear, without_large_matmuls(t.linear), simd),
                   4 * t.linear.dy.rows * low_gradient_in(nullptr, t.linear).stride,
                   dequantized_bytes(t.dy.cast, t.linear.weight),
                   dequantized_bytes(t.dy.transposed, t.x.transposed)});
}

void run(const Fp8LinearBackwardOp& op, const Args<Fp8LinearBackwardOp>& t, Context& c) {
  const int64_t rows = t.dy.cast.rows;
  const Lora& lora = op.linear.forward.lora;
  if (t.linear.dy) run(op.linear, without_large_matmuls(t.linear), c);
  if (t.linear.d_weight) {
    fp8_matmul(c, t.linear.d_weight, {filled_transpose(t.dy, rows), t.dy.scale},
               {filled_transpose(t.x, rows), t.x.scale}, true);
  }
  if (!t.linear.dx) return;
  const Fp8<Tensor> weight = fp8_parts(t.linear.weight);
  fp8_matmul(c, t.linear.dx, {t.dy.cast, t.dy.scale}, {weight.transposed, weight.scale}, false);
  if (!t.linear.lora_a) return;
  const Tensor d_low = low_gradient_in(c.workspace, t.linear);
  project_gradient_down(c, lora, t.linear, d_low);
  for_strips(c, t.linear.dx, [&](const Block& strip, int thread) {
    add_lora_input_gradient(c, lora, t.linear, d_low, strip, thread);
  });
}

}  // namespace lathe::cpu
