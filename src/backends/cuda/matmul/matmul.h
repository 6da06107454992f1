#pragma once

#include <memory>

#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {

// The three products of a linear op. In each, `a` has a row for every token.
enum class Flow : uint8_t {
  forward,    // out = a * b^T
  to_input,   // out = a * b
  to_weight,  // out = a^T * b
};

// `a` and `b` have one type, unless `b` is an int8 or int4 weight; `out` has a's type or f32. Sums are f32.
struct Product {
  Flow flow;
  Tensor a, b, out;
  Write write = Write::replace;
  void* room = nullptr;     // room_for_blocks()
  Tensor bias;              // optional, in out's type
  Tensor a_scale, b_scale;  // of FP8 factors
};

// FP8 factors come already turned, so that every flow is out = a * b^T. `out` is bf16 or f32.
inline Product fp8_product(Flow flow, const Tensor& a, const Tensor& a_scale, const Tensor& b,
                           const Tensor& b_scale, const Tensor& out, Write write = Write::replace) {
  return {.flow = flow, .a = a, .b = b, .out = out, .write = write, .a_scale = a_scale, .b_scale = b_scale};
}

void multiply(const Product& product, Context& c);

// cuBLASLt's handle, and the algorithms chosen so far.
std::shared_ptr<Products> open_products();

}  // namespace lathe::cuda
