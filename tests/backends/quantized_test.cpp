// The ops that take int8 and int4 weights, against the reference and against what quant/blocks.h promises.
#include <algorithm>
#include <cmath>

#include "backends/conformance.h"
#include "backends/cpu/backend.h"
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
             random_indices(rows, vocabulary), gradients ? floats({0.25f}) : nullptr,
             output(rows, 1, Role::f32), gradients ? output(rows, width) : nullptr},
            2 * matmul_tolerance(vocabulary + rows, compute_dtype()));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Quantized, testing::ValuesIn(subjects()),
                         [](const auto& info) { return info.param.name; });

// Matmuls of activations that quantization does change, on each of the CPU's instruction sets.
class IntegerMatmul : public testing::TestWithParam<std::tuple<const cpu::VectorKernels*, DType>> {
 protected:
  static constexpr int64_t kRows = 17, kIn = 96, kOut = 70;

  IntegerMatmul() {
    fill_normal(x_.data(), 0, kRows * kIn, 1, 1);
    fill_normal(weight_.data(), 0, kOut * kIn, 2, 0.1f);
    x_[5] = 300;
    std::fill_n(&x_[kIn], kBlockWidth, 0.0f);
  }

  static DType type() { return std::get<1>(GetParam()); }

  std::vector<float> run_matmul(int64_t first_row, int64_t rows, int thread_count) {
    ThreadPool threads(thread_count);
    const auto backend = cpu::open(threads, *std::get<0>(GetParam()));
    const Form form = backend->weight_form(WeightUse::matmul, type(), DType::f32);
    const Backend::Memory memory = backend->allocate(backend->weight_bytes(kOut, kIn, form));
    const Tensor packed{memory.get(), kOut, kIn, kIn, form.dtype, form.layout};
    backend->run(DeriveOp{}, {Tensor::dense(weight_.data(), kOut, kIn), packed});
    std::vector<float> y(rows * kOut);
    const Args<LinearOp> operands{.x = Tensor::dense(&x_[first_row * kIn], rows, kIn),
                                  .weight = packed,
                                  .y = Tensor::dense(y.data(), rows, kOut)};
    const Backend::Memory workspace =
        backend->allocate(backend->workspace_bytes(LinearOp{}, as_list<LinearOp, Tensor>(operands), {}));
    backend->run(LinearOp{}, operands, {workspace.get()});
    return y;
  }

  std::vector<float> x_ = std::vector<float>(kRows * kIn), weight_ = std::vector<float>(kOut * kIn);
};

TEST_P(IntegerMatmul, StaysWithinTheStatedBound) {
  const std::vector<float> y = run_matmul(0, kRows, 2);
  std::vector<float> buffer(kIn), w(kIn);
  const BlockMatrix one_row(Tensor::dense(buffer.data(), 1, kIn, type()));
  for (int64_t col = 0; col < kOut; ++col) {
    encode_row(one_row, 0, &weight_[col * kIn]);
    decode_row(one_row, 0, w.data());
    for (int64_t row = 0; row < kRows; ++row) {
      double exact = 0, bound = 0;
      for (int64_t block = 0; block < kIn; block += kBlockWidth) {
        double largest = 0, magnitudes = 0;
        for (int64_t i = block; i < block + kBlockWidth; ++i) {
          const double value = x_[row * kIn + i];
          exact += value * w[i];
          largest = std::max(largest, std::abs(value));
          magnitudes += std::abs(w[i]);
        }
        bound += largest / 254 * magnitudes;
      }
      ASSERT_NEAR(y[row * kOut + col], exact, bound) << row << ", " << col;
    }
  }
}

TEST_P(IntegerMatmul, DependsNeitherOnTheBatchNorOnTheThreads) {
  const std::vector<float> whole = run_matmul(0, kRows, 1);
  for (int64_t rows = 1; rows <= 8; ++rows) {
    const auto first = whole.begin() + rows * kOut;
    EXPECT_TRUE(run_matmul(rows, rows, 3) == std::vector<float>(first, first + rows * kOut))
        << rows << " rows";
  }
}

TEST_P(IntegerMatmul, DoesNotHideValuesThatAreNotFinite) {
  x_[2 * kIn + 40] = weight_[3 * kIn + 7] = NAN;
  x_[4 * kIn] = weight_[69 * kIn + 95] = -INFINITY;
  const std::vector<float> y = run_matmul(0, kRows, 1);
  for (int64_t i = 0; i < kRows * kOut; ++i) {
    const int64_t row = i / kOut, col = i % kOut;
    ASSERT_EQ(std::isnan(y[i]), row == 2 || row == 4 || col == 3 || col == 69) << row << ", " << col;
  }
}

INSTANTIATE_TEST_SUITE_P(
    , IntegerMatmul, testing::Combine(testing::ValuesIn(cpu::instruction_sets()), testing::ValuesIn(kTypes)),
    [](const auto& info) {
      return std::get<0>(info.param)->name + ("_" + std::string(name_of(std::get<1>(info.param))));
    });

}  // namespace
}  // namespace lathe
