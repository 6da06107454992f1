#include "backends/devices.h"

#include <gmock/gmock.h>

#include <cmath>

#include "backends/cpu/backend.h"
#include "backends/cpu/matmul/matmul.h"
#include "core/error.h"
#include "core/random.h"

namespace lathe {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Backends, AutoTakesAGpuOnlyIfThereIsOne) {
  ThreadPool threads(1);
  EXPECT_EQ(open_backend("auto", threads)->name(), list_gpus().empty() ? "cpu" : "cuda");
}

TEST(Backends, AskingForAMissingGpuSaysWhatIsMissing) {
  if (!list_gpus().empty()) GTEST_SKIP() << "this machine has a GPU";
  ThreadPool threads(1);
  EXPECT_THAT([&] { open_backend("cuda", threads); },
              ThrowsMessage<InputError>(testing::AllOf(
                  HasSubstr(backend_names().back() == "cuda" ? "NVIDIA driver" : "no CUDA backend"),
                  HasSubstr("--device cpu"))));
}

TEST(Backends, RefusesAnUnknownDevice) {
  ThreadPool threads(1);
  EXPECT_THAT([&] { open_backend("gpu", threads); },
              ThrowsMessage<InputError>(HasSubstr("auto, cpu or cuda")));
}

TEST(WorkStealing, SchedulesEveryIndexOnceAndKeepsBatchesApart) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    uint64_t counter = 0;
    const auto below = [&](int limit) { return static_cast<int>(random_bits(seed, counter++) % limit); };
    const int threads = 1 + below(6), count = below(90), batch = 1 + below(8), present = 1 + below(threads);
    cpu::WorkStealing scheduler(threads);
    scheduler.distribute(count, batch);
    std::vector<int> taken(count);
    for (auto range = scheduler.take(0); range.begin < range.end; range = scheduler.take(below(present))) {
      EXPECT_EQ(range.begin / batch, (range.end - 1) / batch);
      for (int i = range.begin; i < range.end; ++i) ++taken.at(i);
    }
    EXPECT_EQ(taken, std::vector<int>(count, 1)) << "seed " << seed;
  }
}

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

}  // namespace
}  // namespace lathe
