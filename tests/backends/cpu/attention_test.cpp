// The bits of CPU attention depend neither on the threads nor on how a sequence is cut into steps.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <set>
#include <vector>

#include "backends/cpu/backend.h"
#include "backends/cpu/ops/attention/backward_schedule.h"
#include "backends/cpu/ops/kernels.h"
#include "core/random.h"
#include "quant/kv_codec.h"

namespace lathe::cpu {
namespace {

std::vector<float> attention_input(int64_t count, uint64_t key) {
  std::vector<float> values(count);
  fill_normal(values.data(), 0, count, key, 1.5f);
  return values;
}

Tensor index_column(std::vector<int32_t>& values) {
  return values.empty() ? Tensor{} : Tensor::dense(values.data(), std::ssize(values), 1, DType::i32);
}

// The machine's fastest kernels, with bf16 matmuls even if they have to be emulated.
class AttentionRunner {
 public:
  explicit AttentionRunner(int threads) : threads_(threads), c_(threads_, simd_) { simd_.native_bf16 = true; }

  // y, and then d_qkv.
  std::vector<float> train(const AttentionOp& op, std::vector<int32_t> offsets,
                           std::vector<int32_t> prompts) {
    const int64_t rows = offsets.back(), width = op.heads.query_width(), total = op.heads.total_width();
    std::vector<float> qkv = attention_input(rows * total, 1), dy = attention_input(rows * width, 2),
                       result(rows * (width + total), NAN), logsumexp(rows * op.heads.query);
    std::vector<int32_t> keys(rows);
    std::iota(keys.begin(), keys.end(), 0);
    const Args<AttentionBackwardOp> t{Tensor::dense(qkv.data(), rows, total),
                                      index_column(offsets),
                                      index_column(keys),
                                      Tensor::dense(result.data(), rows, width),
                                      Tensor::dense(logsumexp.data(), rows, op.heads.query),
                                      Tensor::dense(dy.data(), rows, width),
                                      Tensor::dense(&result[rows * width], rows, total),
                                      index_column(prompts)};
    std::vector<float> memory(workspace(AttentionBackwardOp{op}, t, simd_) / 4, NAN);
    c_.workspace = memory.data();
    run(op, {t.qkv, t.offsets, t.row_keys, t.y, t.logsumexp, {}, t.prompts}, c_);
    run(AttentionBackwardOp{op}, t, c_);
    return result;
  }

  // y, for one sequence that grows by so many tokens at a time.
  std::vector<float> decode(const CachedAttentionOp& op, const std::vector<int32_t>& steps) {
    const Heads& heads = op.attention.heads;
    const int64_t rows = std::accumulate(steps.begin(), steps.end(), 0),
                  page = heads.key_value * op.head_elements();
    std::vector<int32_t> positions(rows), pages(ceil_div(rows, kPageTokens));
    std::iota(positions.begin(), positions.end(), 0);
    std::iota(pages.rbegin(), pages.rend(), 0);
    std::vector<int32_t> page_offsets{0, static_cast<int32_t>(pages.size())}, cache(pages.size() * page, -1);
    std::vector<float> qkv = attention_input(rows * heads.total_width(), 1),
                       y(rows * heads.query_width(), NAN);
    int64_t done = 0;
    for (const int32_t count : steps) {
      std::vector<int32_t> offsets{0, count};
      run(op,
          {Tensor::dense(qkv.data(), rows, heads.total_width()).row_range(done, count), index_column(offsets),
           index_column(positions).row_range(done, count), index_column(page_offsets), index_column(pages),
           Tensor::dense(cache.data(), std::ssize(pages), page,
                         op.is_int8 ? DType::i32 : op.attention.compute_dtype),
           Tensor::dense(y.data(), rows, heads.query_width()).row_range(done, count)},
          c_);
      done += count;
    }
    return y;
  }

 private:
  VectorKernels simd_ = *instruction_sets().front();
  ThreadPool threads_;
  Context c_;
};

TEST(CpuAttention, TrainingGivesTheSameBitsOnAnyNumberOfThreads) {
  AttentionRunner one(1), three(3), many(24);
  for (const DType type : {DType::f32, DType::bf16}) {
    for (const AttentionOp& op : {AttentionOp{{6, 2, 16}, 0.3f, 0, {}, -1, type},
                                  AttentionOp{{5, 1, 10}, 0.3f, 150, {0.1f, 1}, -1, type}}) {
      for (const std::vector<int32_t>& prompts : {std::vector<int32_t>{}, {-1, 0, 0, -1}}) {
        const std::vector<int32_t> offsets{0, 131, 700, 830, 833};
        const std::vector<float> expected = one.train(op, offsets, prompts);
        EXPECT_TRUE(three.train(op, offsets, prompts) == expected);
        EXPECT_TRUE(many.train(op, offsets, prompts) == expected);
      }
    }
  }
}

TEST(CpuAttention, DecodingGivesTheBitsOfPrefillAndOfTraining) {
  AttentionRunner one(1), many(7);
  const std::vector<int32_t> steps{1, 254, 1, 1, 1, 507, 1, 5, 1, 30, 1};
  for (const DType type : {DType::f32, DType::bf16}) {
    for (const int64_t window : {0, 300}) {
      const AttentionOp op{{6, 2, 16}, 0.3f, window, {}, -1, type};
      for (const bool is_int8 : {false, true}) {
        const std::vector<float> expected = one.decode({op, is_int8}, {803});
        EXPECT_TRUE(one.decode({op, is_int8}, steps) == expected);
        EXPECT_TRUE(many.decode({op, is_int8}, steps) == expected);
        std::vector<float> trained = one.train(op, {0, 803}, {});
        trained.resize(expected.size());
        EXPECT_EQ(trained == expected, !is_int8);
      }
    }
  }
}

TEST(CpuAttention, BackwardGivesWorkTo64ThreadsWithABatchOfOne) {
  const AttentionOp op{{9, 3, 64}};
  for (const int32_t length : {1024, 4096}) {
    std::vector<int32_t> offsets{0, length};
    const std::vector<Span> tiles = spans_of(op.heads, 1, kTileKeys, index_column(offsets), {}, {});
    int64_t slots = 0, pairs = 0;
    for (const std::vector<BackwardTask>& round : schedule_backward(op, tiles, 64).rounds) {
      // Each task goes to the thread that is free first.
      std::multiset<int64_t> ends;
      for (int thread = 0; thread < 64; ++thread) ends.insert(0);
      for (const BackwardTask& task : round) {
        ends.insert(ends.extract(ends.begin()).value() + task.pairs);
        pairs += task.pairs;
      }
      slots += 64 * *ends.rbegin();
    }
    EXPECT_GT(static_cast<double>(pairs) / static_cast<double>(slots), 0.75) << length;
  }
}

TEST(Int8Cache, RotationKeepsSmallColumnsBesideAnOutlier) {
  constexpr int64_t kWidth = 64;
  std::vector<float> key = attention_input(kWidth, 3);
  key[5] = 200;
  const auto error = [&](bool rotates) {
    std::vector<float> x = key;
    std::vector<int8_t> codes(kWidth);
    if (rotates) hadamard(x.data(), kWidth);
    const float scale = quantize_head(x.data(), kWidth, codes.data(), 1) / (rotates ? kWidth : 1);
    x.assign(codes.begin(), codes.end());
    if (rotates) hadamard(x.data(), kWidth);
    double squares = 0;
    for (int64_t i = 0; i < kWidth; ++i) squares += std::pow(x[i] * scale - key[i], 2);
    return std::sqrt(squares);
  };
  // The outlier shrinks by the square root of the width.
  EXPECT_LT(error(true), error(false) / 4);
}

TEST(Int8Cache, ZerosStayZerosAndNanIsNotHidden) {
  std::vector<int8_t> codes(2, 1);
  EXPECT_EQ(quantize_head(std::vector<float>{0, 0}.data(), 2, codes.data(), 1), 0);
  EXPECT_EQ(codes, std::vector<int8_t>(2));
  for (const float bad : {NAN, INFINITY})
    EXPECT_TRUE(std::isnan(quantize_head(std::vector<float>{bad, 1}.data(), 2, codes.data(), 1)));
}

}  // namespace
}  // namespace lathe::cpu
