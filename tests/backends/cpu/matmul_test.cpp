#include "backends/cpu/matmul/matmul.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "backends/cpu/backend.h"
#include "core/random.h"
#include "ops/nn/linear.h"
#include "ops/parameters/derive.h"
#include "quant/blocks.h"

namespace lathe {
namespace {

// Large enough for several passes down k and along n, and for several rows of blocks.
class LargeMatmul : public testing::TestWithParam<DType> {
 protected:
  static constexpr int64_t kRows = 270, kDepth = 2100, kCols = 1400;

  // Rows [first, kRows) of a * b.
  std::vector<float> run_matmul(int thread_count, int64_t first, bool transposed) {
    ThreadPool threads(thread_count);
    cpu::Context context(threads, cpu::chosen_instruction_set());
    const int64_t rows = kRows - first;
    std::vector<float> result(rows * kCols, NAN);
    const Tensor c = Tensor::dense(result.data(), rows, kCols);
    const Tensor a = transposed ? Tensor::dense(a_.data(), kDepth, kRows).col_range(first, rows)
                                : Tensor::dense(a_.data(), kRows, kDepth).row_range(first, rows);
    const auto add_one = [&](const cpu::Block& block, int) {
      for (int64_t i = block.row; i < block.row + block.rows; ++i) {
        for (int64_t j = block.col; j < block.col + block.cols; ++j) c.row(i)[j] += 1;
      }
    };
    cpu::matmul(context, c, {a, transposed}, {Tensor::dense(b_.data(), kDepth, kCols)},
                {.compute_dtype = GetParam(), .epilogue = add_one});
    return result;
  }

  static std::vector<float> normal(int64_t count) {
    std::vector<float> values(count);
    fill_normal(values.data(), 0, count, count, 1);
    return values;
  }

  std::vector<float> a_ = normal(kRows * kDepth), b_ = normal(kDepth * kCols);
};

TEST_P(LargeMatmul, IsRightAndTheSameOnAnyThreadsAndInAnyBatch) {
  for (const bool transposed : {false, true}) {
    const std::vector<float> all = run_matmul(1, 0, transposed);
    for (int64_t j = 0; j < kCols; j += 7) {
      const int64_t i = j % kRows;
      double sum = 1;
      for (int64_t k = 0; k < kDepth; ++k) {
        sum += double{round_to(GetParam(), a_[transposed ? k * kRows + i : i * kDepth + k])} *
               round_to(GetParam(), b_[k * kCols + j]);
      }
      // Each addition may lose an epsilon of a sum near sqrt(kDepth), and the losses add like a random walk.
      ASSERT_NEAR(all[i * kCols + j], sum, 4 * kDepth * 0x1p-23) << i << ", " << j;
    }
    for (const int64_t first : {int64_t{0}, kRows - 64, kRows - 1})
      EXPECT_TRUE(run_matmul(3, first, transposed) == std::vector(all.begin() + first * kCols, all.end()))
          << first;
  }
}

INSTANTIATE_TEST_SUITE_P(, LargeMatmul, testing::Values(DType::f32, DType::bf16),
                         [](const auto& info) { return std::string(name_of(info.param)); });

// Matmuls of activations that quantization does change, on each of the CPU's instruction sets.
class IntegerMatmul : public testing::TestWithParam<std::tuple<const cpu::VectorKernels*, DType>> {
 protected:
  static constexpr int64_t kRows = 200, kIn = 96, kOut = 70;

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
  for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 47, 48, 97}) {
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

INSTANTIATE_TEST_SUITE_P(, IntegerMatmul,
                         testing::Combine(testing::ValuesIn(cpu::instruction_sets()),
                                          testing::Values(DType::int8, DType::int4)),
                         [](const auto& info) {
                           return std::get<0>(info.param)->name +
                                  ("_" + std::string(name_of(std::get<1>(info.param))));
                         });

}  // namespace
}  // namespace lathe
