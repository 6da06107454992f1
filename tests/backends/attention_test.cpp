// Attention in the compute dtype, over long contexts and with an int8 cache.
#include <cmath>
#include <numeric>
#include <vector>

#include "backends/conformance.h"
#include "ops/nn/attention.h"

namespace lathe {
namespace {

// A handful of f32 operations on each element, and four standard deviations of a sum of k terms.
double attention_sum_error(int64_t k) { return (8 + 4 * std::sqrt(static_cast<double>(k))) * 0x1p-23; }

// Rounding the terms of a weighted mean to bf16 moves it by at most 2^-8 of the largest term, which is within
// twice the largest result.
double attention_rounding_error(DType compute_dtype, int roundings) {
  return compute_dtype == DType::bf16 ? roundings * 2 * 0x1p-8 : 0;
}

// With a scale that is a power of two, the scores of such queries and keys are exact in any compute dtype.
Operand exact_in_bf16(Operand x) {
  for (float& value : x.values) value = round_to(DType::bf16, value);
  return x;
}

TEST_P(Conformance, AttentionInTheComputeDtype) {
  struct Shape {
    Heads heads;
    int64_t window;
    float dropout;
    std::vector<int32_t> offsets, prompts;
  };
  for (const Shape& s : {Shape{{3, 1, 64}, 0, 0, {0, 1, 18, 18, 149}, {}},
                         {{5, 1, 10}, 70, 0.2f, {0, 141, 144}, {}},
                         {{2, 2, 34}, 0, 0, {0, 67, 70, 137}, {-1, 0, 0}},
                         {{1, 1, 7}, 0, 0, {0, 33}, {}}}) {
    const Heads& heads = s.heads;
    const AttentionOp op{heads, 0.125f, s.window, {s.dropout, 3}, -1, compute_dtype()};
    const int64_t rows = s.offsets.back();
    const Operand *qkv = keep(exact_in_bf16(*activation(rows, heads.total_width(), 1.5f))),
                  *offsets = indices(s.offsets), *prompts = s.prompts.empty() ? nullptr : indices(s.prompts),
                  *keys = op.dropout ? random_indices(rows, int64_t{1} << 31) : nullptr,
                  *y = output(rows, heads.query_width()),
                  *logsumexp = output(rows, heads.query, Operand::Role::f32);
    // Forward rounds the weights. Backward rounds them or the scores' gradients, and reads forward's y.
    check(op, {qkv, offsets, keys, y, logsumexp, floats(1, heads.query), prompts},
          attention_sum_error(rows + heads.width) + attention_rounding_error(compute_dtype(), 1));
    check(AttentionBackwardOp{op},
          {qkv, offsets, keys, y, logsumexp, keep(exact_in_bf16(*activation(rows, heads.query_width()))),
           output(rows, heads.total_width()), prompts},
          attention_sum_error(rows + heads.width) + attention_rounding_error(compute_dtype(), 2));
  }
}

// Each key outscores all before it, by more than exp() could hold over a few tiles.
TEST_P(Conformance, AttentionWithRisingScores) {
  constexpr int32_t kRows = 300;
  const AttentionOp op{{1, 1, 2}, 1};
  Operand* qkv = keep(*activation(kRows, 6));
  for (int64_t i = 0; i < kRows; ++i) {
    qkv->values[6 * i] = i % 2 ? 1 : -1;
    qkv->values[6 * i + 1] = 0;
    qkv->values[6 * i + 2] = std::floor(static_cast<float>(i) / 2);
  }
  check(op, {qkv, indices({0, kRows}), nullptr, output(kRows, 2), output(kRows, 1, Operand::Role::f32)},
        attention_sum_error(kRows));
}

// A prompt, and then steps whose keys the threads share out.
TEST_P(Conformance, CachedAttentionOverLongContextsAndInInt8) {
  struct Shape {
    CachedAttentionOp op;
    int32_t prompt;
  };
  for (Shape s : {Shape{{{{1, 1, 4}, 0.5f}}, 511},
                  {{{{2, 1, 6}, 0.5f, 20}, true}, 255},
                  {{{{4, 2, 64}, 0.125f}, true}, 63},
                  {{{{1, 1, 80}, 0.125f}, true}, 5},
                  {{{{3, 1, 7}, 0.25f}, true}, 66}}) {
    s.op.attention.compute_dtype = compute_dtype();
    const Heads& heads = s.op.attention.heads;
    const Operand* cache =
        keep({.role = Operand::Role::activation,
              .rows = 10,
              .cols = heads.key_value * s.op.head_elements(),
              .dense = true,
              .opaque = true,
              .dtype = s.op.is_int8 ? DType::i32 : backend().cache_type(heads, compute_dtype())});
    const Operand *page_offsets = indices({0, 9, 10}), *pages = indices({7, 2, 5, 0, 8, 1, 6, 3, 9, 4}),
                  *sinks = heads.width == 6 ? floats(1, heads.query) : nullptr;
    int32_t length = 0, other = 0;
    for (const int32_t count : {s.prompt, 1, 1, 3}) {
      std::vector<int32_t> positions(count);
      std::iota(positions.begin(), positions.end(), length);
      positions.push_back(other++);
      length += count;
      // In int8, the widened values are rounded as well as the weights. So are the rotated queries and the
      // keys, whose error grows with the scores. It gets no allowance, which holds at these small scores.
      check(s.op,
            {keep(exact_in_bf16(*activation(count + 1, heads.total_width()))), indices({0, count, count + 1}),
             indices(positions), page_offsets, pages, cache, output(count + 1, heads.query_width()), sinks},
            attention_sum_error(length + heads.width) +
                attention_rounding_error(compute_dtype(), s.op.is_int8 ? 2 : 1));
    }
  }
}

}  // namespace
}  // namespace lathe
