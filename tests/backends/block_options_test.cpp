// The ops and attributes by which families depart from LLaMA's block.
#include <cmath>

#include "backends/conformance.h"
#include "ops/ops.h"

namespace lathe {
namespace {

// A handful of f32 operations on each element, and four standard deviations of a sum of k terms.
double rounding_of(int64_t k) { return (8 + 4 * std::sqrt(static_cast<double>(k))) * 0x1p-23; }

TEST_P(Conformance, Scales) {
  for (const int64_t rows : {0, 5}) {
    for (const int64_t width : {3, 64, 131}) {
      check(ScaleOp{-1.7f},
            {activation(rows, width), width > 3 ? floats(1, 1) : nullptr, output(rows, width)},
            rounding_of(0));
      check(QueryScaleOp{0.3f, 100, width / 2},
            {activation(rows, width), random_indices(rows, 1000), output(rows, width)}, rounding_of(0));
    }
  }
}

TEST_P(Conformance, SoftCap) {
  for (const float stddev : {0.01f, 10.0f, 5000.0f}) {
    const int64_t width = stddev == 10 ? 16411 : 37;
    check(SoftCapOp{30}, {floats(2, width, stddev), output(2, width, Operand::Role::f32)}, rounding_of(0));
  }
}

TEST_P(Conformance, SigmoidGate) {
  for (const auto& [gates, span] : {std::pair{131, 1}, {64, 1}, {1, 300}, {3, 7}}) {
    for (const int64_t rows : {0, 9}) {
      const int64_t width = gates * span;
      const Operand *x = activation(rows, width), *gate = activation(rows, gates, gates == 64 ? 60 : 2);
      check(SigmoidGateOp{}, {x, gate, output(rows, width)}, rounding_of(0));
      check(
          SigmoidGateBackwardOp{},
          {activation(rows, width), gate, activation(rows, width), output(rows, width), output(rows, gates)},
          rounding_of(span));
    }
  }
}

TEST_P(Conformance, GatherColumns) {
  for (const int64_t w : {1, 5, 16}) {
    for (const int64_t rows : {0, 7}) {
      // Every third run of a, a part of b, and a part of a for the second time.
      const GatherColumnsOp op{
          {{false, w, 0, w, 3, 3 * w}, {true, 2, 3 * w, 11}, {false, 0, 3 * w + 11, 2 * w}}};
      const int64_t width = 5 * w + 11;
      check(op, {activation(rows, 9 * w), activation(rows, 14), nullptr, output(rows, width)}, 0);
      check(op.reversed(false),
            {activation(rows, width), nullptr, activation(rows, 9 * w), output(rows, 9 * w)}, rounding_of(0));
      check(op.reversed(true), {activation(rows, width), nullptr, nullptr, output(rows, 14)}, 0);
    }
  }
}

TEST_P(Conformance, NormsOfGroupsWithAnOffsetOrNoWeight) {
  for (const int64_t group : {0, 7, 32}) {
    for (const bool weighted : {true, false}) {
      const NormOp op{NormKind::rms, 1e-5f, 1, group};
      const int64_t rows = 37, width = 224, each = op.width_in(width);
      const auto vector = [&] { return weighted ? floats(1, each) : nullptr; };
      check(op,
            {activation(rows, width), activation(rows, width), vector(), nullptr, output(rows, width),
             output(rows, width)},
            rounding_of(each));
      check(NormBackwardOp{op},
            {activation(rows, width), vector(), activation(rows, width), activation(rows, width),
             output(rows, width), vector()},
            rounding_of(rows * width / each + each));
    }
  }
}

TEST_P(Conformance, HeadNormOfValuesAndAcrossHeads) {
  const Heads heads{4, 2, 10};
  const int64_t rows = 37, width = heads.total_width();
  for (const bool across : {false, true}) {
    const HeadNormOp op{heads, 1e-6f, across ? 0.0f : 1.0f, !across};
    const auto query = [&] { return floats(1, across ? heads.query_width() : heads.width); };
    const auto key = [&] { return floats(1, across ? heads.key_value_width() : heads.width); };
    check(op, {activation(rows, width), query(), key(), output(rows, width)}, rounding_of(width));
    check(HeadNormBackwardOp{op},
          {activation(rows, width), query(), key(), activation(rows, width), output(rows, width), query(),
           key()},
          rounding_of(rows * heads.query + width));
  }
}

TEST_P(Conformance, PartialAndLongRope) {
  for (const auto& [heads, rotary] : {std::pair{Heads{4, 2, 16}, 6}, {{3, 0, 64}, 64}, {{1, 1, 512}, 512}}) {
    RopeTableOp op{.scale = 1.25f, .short_length = 3};
    for (int j = 0; j < rotary; j += 2) {
      op.frequencies.push_back(std::pow(0.9, j));
      op.long_frequencies.push_back(std::pow(0.8, j + 1));
    }
    const Operand* table = output(11, rotary, Operand::Role::f32);
    check(op, {indices({0, 1, 2, 0, 1, 2, 3, 0, 0, 1, 2}), table}, rounding_of(0));
    for (const bool inverse : {false, true})
      check(RopeOp{heads, inverse},
            {activation(11, heads.total_width()), table, output(11, heads.total_width())}, rounding_of(0));
  }
}

TEST_P(Conformance, CappedLinearCrossEntropy) {
  const int64_t rows = 19, width = 16;
  for (const int64_t vocabulary : {7, 2051}) {
    const bool rescaled = vocabulary == 7;
    const auto form = [&](WeightUse use) { return backend().weight_form(use, DType::f32, compute_dtype()); };
    const auto by_token = [&](float stddev) { return rescaled ? floats(1, vocabulary, stddev) : nullptr; };
    const Operand* w = weight(vocabulary, width, form(WeightUse::matmul), 0.7f);
    // The logits' gradient enters two matmuls, which round it to the compute dtype; the reference does not.
    check(LinearCrossEntropyOp{compute_dtype(), 3},
          {activation(rows, width), w, same_weight(w, form(WeightUse::backward_matmul)),
           random_indices(rows, vocabulary), floats(rows, 1, 0.25f), output(rows, 1, Operand::Role::f32),
           output(rows, width), floats(vocabulary, width, 0.01f), by_token(0.5f), by_token(1),
           by_token(0.01f), by_token(0.01f)},
          rounding_of(vocabulary + rows) + (compute_dtype() != DType::f32 ? 2 * 0x1p-8 : 0));
  }
}

}  // namespace
}  // namespace lathe
