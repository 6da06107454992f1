// The ops that take int8 and int4 weights, against the reference and against what quant/blocks.h promises.
#include <algorithm>
#include <cmath>

#include "backends/conformance.h"
#include "core/random.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/embedding.h"
#include "ops/nn/linear.h"
#include "ops/parameters/derive.h"
#include "quant/blocks.h"

namespace lathe {
namespace {

using Role = Operand::Role;

constexpr DType kTypes[] = {DType::int8, DType::int4};

// As in conformance_test.cpp, and a backend may or may not round the weights to the compute dtype.
double matmul_tolerance(int64_t k, DType compute_dtype) {
  return (8 + 4 * std::sqrt(static_cast<double>(k))) * 0x1p-23 + (compute_dtype == DType::f32   ? 0
                                                                  : compute_dtype == DType::f16 ? 0x1p-11
                                                                                                : 0x1p-8);
}

// Activations that no rounding changes: in each block, a power of two times integers that reach 127.
Operand exact_activation(int64_t rows, int64_t cols) {
  Operand x{Role::activation, rows, cols, std::vector<float>(rows * cols)};
  for (int64_t i = 0; i < rows * cols; ++i) {
    const uint64_t block = random_bits(3, i / kBlockWidth);
    const int code = static_cast<int>(random_bits(4, i) % 255) - 127;
    const bool largest = static_cast<int64_t>(block / 4 % kBlockWidth) == i % kBlockWidth;
    x.values[i] = std::ldexp(static_cast<float>(!largest   ? code
                                                : code < 0 ? -127
                                                           : 127),
                             static_cast<int>(block % 4) - 9);
  }
  return x;
}

class Quantized : public Conformance {
 protected:
  Form form(WeightUse use, DType type, bool plain = false) const {
    return plain ? Form{type} : backend().weight_form(use, type, compute_dtype());
  }
};

// Lookups are exact, so this also shows that each backend makes the reference's scales and codes.
TEST_P(Quantized, Embedding) {
  for (const DType type : kTypes) {
    for (const bool plain : {false, true}) {
      constexpr int64_t kRows = 37, kWidth = 160;
      Operand table = *weight(kRows, kWidth, form(WeightUse::matmul, type, plain), 1);
      // From rows whose scale rounds to zero, through subnormal scales, to large ones.
      for (int64_t i = 0; i < kRows * kWidth; ++i)
        table.values[i] = std::ldexp(table.values[i], static_cast<int>(i / kWidth) - 26);
      std::fill_n(table.values.end() - 2 * kBlockWidth, kBlockWidth, 0.0f);
      std::vector<int32_t> ids(kRows);
      for (int32_t i = 0; i < kRows; ++i) ids[i] = i * 5 % kRows;
      check(EmbeddingOp{}, {indices(ids), keep(table), output(kRows, kWidth)}, 0);
    }
  }
}

TEST_P(Quantized, Linear) {
  struct Shape {
    int64_t rows, in, out;
  };
  int round = 0;
  for (const Shape& s : {Shape{1, 32, 200},
                         {1, 800, 33},
                         {2, 96, 47},
                         {3, 64, 64},
                         {4, 32, 5},
                         {5, 160, 17},
                         {0, 32, 8},
                         {13, 4128, 9},
                         {7, 32, 1100},
                         {400, 64, 41}}) {
    for (const DType type : kTypes) {
      const bool plain = ++round % 3 == 0;
      const LinearOp op{compute_dtype()};
      const Operand* w = weight(s.out, s.in, form(WeightUse::matmul, type, plain), 0.1f);
      check(op,
            {.x = keep(exact_activation(s.rows, s.in)),
             .weight = w,
             .bias = pick({0, 1}) ? floats(1, s.out) : nullptr,
             .y = output(s.rows, s.out, round % 5 ? Role::activation : Role::f32)},
            matmul_tolerance(s.in, compute_dtype()));
      check(LinearBackwardOp{op},
            {.weight = same_weight(w, form(WeightUse::backward_matmul, type, plain)),
             .dy = activation(s.rows, s.out),
             .dx = output(s.rows, s.in)},
            matmul_tolerance(s.out, compute_dtype()));
    }
  }
}

// The largest sums that a block can make, which 16-bit parts must hold.
TEST_P(Quantized, ExtremeCodes) {
  constexpr int64_t kWidth = 64;
  for (const DType type : kTypes) {
    Operand x{Role::activation, 2, kWidth, std::vector<float>(2 * kWidth, 127)};
    Operand w{Role::weight, 2, kWidth, std::vector<float>(2 * kWidth, 1), {}, form(WeightUse::matmul, type),
              true};
    std::fill_n(x.values.begin(), kWidth, -127.0f);
    // In int4 the largest magnitude takes the lowest code, and these take the highest.
    std::fill_n(w.values.begin(), kWidth, -0.9f);
    w.values[0] = w.values[kBlockWidth] = 1;
    check(LinearOp{compute_dtype()}, {.x = keep(x), .weight = keep(w), .y = output(2, 2)},
          matmul_tolerance(kWidth, compute_dtype()));
  }
}

TEST_P(Quantized, LinearWithLora) {
  for (const DType type : kTypes) {
    const int64_t rows = type == DType::int8 ? 200 : 3, in = 64, rank = 8,
                  out = type == DType::int8 ? 272 : 600;
    const LinearOp op{compute_dtype(), {rank, {{0, 72, 0, 2}, {104, 168, 72, 0.5f}}}};
    const Form low_rank = form(WeightUse::low_rank, DType::f32);
    const Operand *x = keep(exact_activation(rows, in)),
                  *w = weight(out, in, form(WeightUse::matmul, type), 0.1f),
                  *a = weight(2 * rank, in, low_rank, 0.1f), *b = weight(rank, 240, low_rank, 0.3f),
                  *low = output(rows, 2 * rank);
    check(op, {x, w, floats(1, out), a, b, nullptr, output(rows, out), low},
          matmul_tolerance(in, compute_dtype()));
    check(
        LinearBackwardOp{op},
        {x, same_weight(w, form(WeightUse::backward_matmul, type)), a, b, nullptr, low, activation(rows, out),
         output(rows, in), nullptr, nullptr, floats(2 * rank, in), floats(rank, 240)},
        matmul_tolerance(out + rows + in, compute_dtype()));
  }
}

TEST_P(Quantized, LinearCrossEntropy) {
  for (const DType type : kTypes) {
    for (const bool gradients : {false, true}) {
      const int64_t rows = gradients ? 9 : 530, width = 64, vocabulary = gradients ? 1031 : 45;
      const Operand* w = weight(vocabulary, width, form(WeightUse::matmul, type), 0.2f);
      // The logits' gradient is rounded to the compute dtype too.
      check(LinearCrossEntropyOp{compute_dtype()},
            {keep(exact_activation(rows, width)), w,
             gradients ? same_weight(w, form(WeightUse::backward_matmul, type)) : nullptr,
             random_indices(rows, vocabulary), gradients ? floats(rows, 1, 0.25f) : nullptr,
             output(rows, 1, Role::f32), gradients ? output(rows, width) : nullptr},
            2 * matmul_tolerance(vocabulary + rows, compute_dtype()));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Quantized, testing::ValuesIn(subjects()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace lathe
