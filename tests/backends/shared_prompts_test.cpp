#include <cmath>
#include <vector>

#include "backends/conformance.h"
#include "ops/nn/attention.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/scale.h"

namespace lathe {
namespace {

// A handful of f32 operations on each element, and four standard deviations of a sum of k terms.
double error_of_sum(int64_t k) { return (8 + 4 * std::sqrt(static_cast<double>(k))) * 0x1p-23; }

TEST_P(Conformance, AttentionOverSharedPrompts) {
  struct Shape {
    Heads heads;
    int64_t window;
    float dropout;
    bool sinks;
    std::vector<std::vector<int32_t>> groups;  // the lengths of a prompt and of its continuations
  };
  for (const Shape& s : {Shape{{4, 2, 64}, 0, 0, false, {{3}, {70, 5, 66, 1}, {9}, {64, 2, 3}}},
                         {{3, 1, 10}, 20, 0.2f, true, {{1, 1, 1}, {90, 30, 0, 75}}},
                         {{1, 1, 128}, 100, 0, false, {{130, 80, 7}}},
                         {{1, 1, 67}, 0, 0.1f, false, {{15, 20, 50}}},
                         {{1, 1, 256}, 1, 0, false, {{17, 3, 18}}},
                         // Heads too wide for a GPU's tiles.
                         {{2, 1, 300}, 6, 0, true, {{2}, {7, 3, 8}, {4, 1, 2}}}}) {
    std::vector<int32_t> bounds{0}, continued;
    for (const std::vector<int32_t>& lengths : s.groups) {
      const auto prompt = static_cast<int32_t>(continued.size());
      for (size_t i = 0; i < lengths.size(); ++i) {
        continued.push_back(i == 0 ? -1 : prompt);
        bounds.push_back(bounds.back() + lengths[i]);
      }
    }
    const Heads& heads = s.heads;
    const int64_t rows = bounds.back();
    const AttentionOp op{heads, 1 / std::sqrt(static_cast<float>(heads.width)), s.window, {s.dropout, 3}};
    const Operand *offsets = indices(bounds), *prompts = indices(continued),
                  *qkv = activation(rows, heads.total_width(), 1.5f),
                  *keys = op.dropout ? random_indices(rows, int64_t{1} << 31) : nullptr,
                  *y = output(rows, heads.query_width()),
                  *logsumexp = output(rows, heads.query, Operand::Role::f32);
    check(op, {qkv, offsets, keys, y, logsumexp, s.sinks ? floats(1, heads.query) : nullptr, prompts},
          error_of_sum(rows + heads.width));
    check(AttentionBackwardOp{op},
          {qkv, offsets, keys, y, logsumexp, activation(rows, heads.query_width()),
           output(rows, heads.total_width()), prompts},
          error_of_sum(rows + heads.width));
  }
}

TEST_P(Conformance, ScaleByRow) {
  check(ScaleOp{}, {activation(7, 67), floats(7, 1), output(7, 67)}, error_of_sum(0));
}

TEST_P(Conformance, LinearCrossEntropyWithTemperature) {
  const int64_t rows = 19, width = 16, vocabulary = 1051;
  const auto form = [&](WeightUse use) { return backend().weight_form(use, DType::f32, compute_dtype()); };
  for (const LinearCrossEntropyOp& op :
       {LinearCrossEntropyOp{compute_dtype(), 0, 0.7f}, LinearCrossEntropyOp{compute_dtype(), 3, 1.6f}}) {
    const Operand* w = weight(vocabulary, width, form(WeightUse::matmul), 0.7f);
    // The logits' gradient enters two matmuls, which round it to the compute dtype; the reference does not.
    check(op,
          {activation(rows, width), w, same_weight(w, form(WeightUse::backward_matmul)),
           random_indices(rows, vocabulary), floats(rows, 1, 0.25f), output(rows, 1, Operand::Role::f32),
           output(rows, width), floats(vocabulary, width, 0.01f)},
          error_of_sum(vocabulary + rows) + (compute_dtype() != DType::f32 ? 2 * 0x1p-8 : 0));
  }
}

}  // namespace
}  // namespace lathe
