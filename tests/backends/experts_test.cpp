// The ops of a mixture of experts, and attention sinks, against the reference.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/conformance.h"
#include "core/random.h"
#include "ops/experts/clamped_swiglu.h"
#include "ops/experts/expert_linear.h"
#include "ops/nn/attention.h"
#include "quant/blocks.h"
#include "quant/row_formats.h"

namespace lathe {
namespace {

// A few operations in f32, or a sum of some hundred terms.
constexpr double kExpertsTolerance = 2e-5;

class Experts : public Conformance {
 protected:
  using Role = Operand::Role;

  struct Routing {
    const Operand *logits, *gates, *choices, *logsumexp;
    Routes<const Operand*> routes;
  };

  const Operand* index_output(int64_t rows, int64_t cols) {
    return keep({Role::index, rows, cols, {}, {}, {}, true});
  }

  // Expert 1 is chosen last, so it may get no rows, and expert 0 gets the most. Some logits are equal.
  Routing route(const RouteOp& op, int64_t tokens, int64_t experts) {
    Operand logits = *activation(tokens, experts);
    for (int64_t i = 0; i < tokens * experts; ++i)
      logits.values[i] = std::round(4 * logits.values[i]) / 4 + (i % experts == 0   ? 2
                                                                 : i % experts == 1 ? -9
                                                                                    : 0);
    const Routing r{
        keep(logits),
        output(tokens, op.top, Role::f32),
        index_output(tokens, op.top),
        output(tokens, 1, Role::f32),
        {index_output(tokens, op.top), index_output(tokens * op.top, 1), index_output(experts + 1, 1)}};
    check(op, {r.logits, r.gates, r.choices, r.logsumexp, r.routes}, kExpertsTolerance);
    return r;
  }

  struct Layer {
    int64_t tokens, experts, top, in, out;
    DType stored;
    int64_t rank = 0;
    bool trained = false, plain = false;
    const BlockFormat* format = nullptr;  // of DType::blocks
    int64_t first = 0, others = 0;        // of a tensor rank
  };

  void check_layer(const Layer& s, bool combines) {
    const Routing r = route({s.top, true}, s.tokens, s.experts + s.others);
    const ExpertLinearOp op{compute_dtype(), s.experts, s.top, 1.5f, s.first, s.others};
    const auto form = [&](WeightUse use, DType stored) {
      const Form packed = backend().weight_form(use, stored, compute_dtype());
      return s.plain || s.out % kPackedExpertRows != 0 ? Form{packed.dtype} : packed;
    };
    const Form small = form(WeightUse::low_rank, DType::f32);
    const int64_t routed = s.tokens * s.top, x_rows = combines ? routed : s.tokens,
                  y_rows = combines ? s.tokens : routed, ranks = s.experts * s.rank;
    const Operand *x = s.format ? keep(exact_in_blocks(x_rows, s.in)) : activation(x_rows, s.in),
                  *gates = combines ? r.gates : nullptr,
                  *w = s.format ? block_weight(s.in, RowFormats::of({{s.format, 0, s.experts * s.out}}),
                                               s.out % kPackedExpertRows != 0)
                                : weight(s.experts * s.out, s.in, form(WeightUse::matmul, s.stored), 0.2f),
                  *bias = s.trained ? floats(1, s.experts * s.out) : nullptr,
                  *a = s.rank ? weight(ranks, s.in, small, 0.2f) : nullptr,
                  *b = s.rank ? weight(ranks, s.out, small, 0.2f) : nullptr,
                  *low = s.rank ? output(routed, s.rank) : nullptr;
    // Integer matmuls round x to 8 bits. A product of a gate may round to either side in 16 bits.
    const bool integers = has_blocks(s.stored);
    const double rounding = compute_dtype() == DType::f32   ? 0
                            : compute_dtype() == DType::f16 ? 0x1p-11
                                                            : 0x1p-8;
    check(op, {x, gates, r.routes, w, bias, a, b, output(y_rows, s.out), low},
          kExpertsTolerance + (integers ? 0x1p-7 + rounding : 0));
    check(ExpertLinearBackwardOp{op},
          {x, gates, r.routes, same_weight(w, form(WeightUse::backward_matmul, s.stored)), bias, a, b, low,
           activation(y_rows, s.out), output(x_rows, s.in),
           combines ? output(s.tokens, s.top, Role::f32) : nullptr,
           s.trained ? floats(s.experts * s.out, s.in) : nullptr,
           s.trained ? floats(1, s.experts * s.out) : nullptr, s.rank ? floats(ranks, s.in) : nullptr,
           s.rank ? floats(ranks, s.out) : nullptr},
          kExpertsTolerance + (integers || (combines && s.trained) ? rounding : 0));
  }
};

TEST_P(Experts, RoutingAndItsGradients) {
  for (const RouteOp& op : {RouteOp{1, false}, RouteOp{3, true}, RouteOp{5, false}}) {
    const int64_t tokens = op.top == 1 ? 1 : 50, experts = op.top == 3 ? 37 : 5;
    const Routing r = route(op, tokens, experts);
    const Operand *first = output(2, experts, Role::f32), *both = output(2, experts, Role::f32),
                  *slopes = output(1, experts, Role::f32);
    check(ExpertLoadOp{}, {r.logits, r.logsumexp, r.routes.bounds, nullptr, first}, kExpertsTolerance);
    check(ExpertLoadOp{}, {r.logits, r.logsumexp, r.routes.bounds, first, both}, kExpertsTolerance);
    check(BalanceLossOp{op.top, 0.3f}, {both, floats(tokens, 1), floats(1, 1), slopes}, kExpertsTolerance);
    check(RouteBackwardOp{op},
          {r.logits, r.gates, r.choices, r.logsumexp, floats(tokens, op.top), op.top == 1 ? nullptr : slopes,
           output(tokens, experts)},
          kExpertsTolerance);
  }
}

// A diverged run must report NaN, and not index outside the weights.
TEST_P(Experts, NanGetsValidExperts) {
  const auto unchecked = [&](int64_t cols) { return keep({Role::f32, 2, cols, {}, {}, {}, true, true}); };
  check(RouteOp{2, true},
        {keep({Role::activation, 2, 40, std::vector<float>(80, NAN)}),
         unchecked(2),
         index_output(2, 2),
         unchecked(1),
         {index_output(2, 2), index_output(4, 1), index_output(41, 1)}},
        0);
}

TEST_P(Experts, Linear) {
  for (const Layer& layer : {Layer{1, 5, 2, 70, 128, DType::bf16},
                             {70, 4, 2, 40, 64, DType::bf16, 3},
                             {9, 3, 2, 67, 21, DType::f32, 17, true},
                             {270, 3, 1, 9, 64, DType::f32, 0, true},
                             {5, 3, 2, 1600, 64, DType::f16},
                             {5, 3, 2, 8, 1600, DType::bf16}}) {
    for (const bool combines : {false, true}) check_layer(layer, combines);
  }
}

TEST_P(Experts, SomeOfTheRoutersExperts) {
  for (const Layer& layer : {Layer{90, 2, 2, 19, 64, DType::f32, 3, true, false, nullptr, 2, 3},
                             {9, 1, 2, 8, 21, DType::f32, 0, true, false, nullptr, 1, 3}}) {
    for (const bool combines : {false, true}) check_layer(layer, combines);
  }
}

TEST_P(Experts, QuantizedLinear) {
  for (const DType type : {DType::int8, DType::int4}) {
    check_layer({14, 4, 2, 96, 128, type, 2}, type == DType::int8);
    check_layer({7, 3, 2, 96, 21, type}, type == DType::int4);
  }
}

TEST_P(Experts, LinearInBlockFormats) {
  const auto in = [](BlockType type, Layer layer) {
    layer.format = &block_format(type);
    return layer;
  };
  check_layer(in(BlockType::q4_k, {9, 2, 2, 256, 64, DType::blocks, 2}), true);
  check_layer(in(BlockType::mxfp4, {5, 3, 2, 96, 128, DType::blocks}), false);
  check_layer(in(BlockType::fp8, {5, 3, 2, 96, 64, DType::blocks}), true);
  check_layer(in(BlockType::q6_k, {3, 3, 2, 256, 21, DType::blocks}), false);
}

// A token's result has the same bits alone and in a batch.
TEST_P(Experts, RowsAreIndependent) {
  constexpr int64_t kExperts = 3, kTop = 2, kIn = 40, kOut = 64, kTokens = 60;
  const Operand* w =
      weight(kExperts * kOut, kIn, backend().weight_form(WeightUse::matmul, DType::bf16, compute_dtype()), 1);
  const Operand all_x = *activation(kTokens * kTop, kIn);
  const auto first_token = [&](int32_t tokens) {
    // Every token chooses experts 0 and 2.
    std::vector<int32_t> rows, slots;
    Operand x{Role::activation, tokens * kTop, kIn};
    for (int32_t i = 0; i < tokens * kTop; ++i) {
      rows.push_back(i % 2 * tokens + i / 2);
      slots.push_back(i % tokens * 2 + i / tokens);
      x.values.insert(x.values.end(), &all_x.values[slots.back() * kIn],
                      &all_x.values[slots.back() * kIn] + kIn);
    }
    const Operand* y = output(tokens, kOut);
    check(ExpertLinearOp{compute_dtype(), kExperts, kTop},
          {.x = keep(x),
           .gates = keep({Role::f32, tokens, kTop, std::vector<float>(tokens * kTop, 0.3f), {}, {}, true}),
           .routes = {keep({Role::index, tokens, kTop, {}, rows, {}, true}), indices(slots),
                      indices({0, tokens, tokens, 2 * tokens})},
           .weight = w,
           .y = y},
          kExpertsTolerance);
    std::vector<float> result = values(y);
    result.resize(kOut);
    return result;
  };
  EXPECT_EQ(first_token(1), first_token(kTokens));
}

TEST_P(Experts, ClampedSwiglu) {
  const ClampedSwigluOp op{1.702f, 1.5f};
  for (const int64_t width : {1, 11, 45}) {
    check(op, {activation(5, 2 * width, 2), output(5, width)}, kExpertsTolerance);
    check(ClampedSwigluBackwardOp{op},
          {activation(5, 2 * width, 2), activation(5, width), output(5, 2 * width)}, kExpertsTolerance);
  }
}

TEST_P(Experts, AttentionSinks) {
  for (const AttentionOp& op : {AttentionOp{{4, 2, 64}, 0.125f}, AttentionOp{{3, 1, 10}, 0.3f, 5}}) {
    constexpr int32_t kTokens = 75;
    const Heads& heads = op.heads;
    const Operand *qkv = activation(kTokens, heads.total_width()), *offsets = indices({0, 3, kTokens}),
                  *sinks = floats(1, heads.query, 2), *y = output(kTokens, heads.query_width()),
                  *logsumexp = output(kTokens, heads.query, Role::f32),
                  *dy = activation(kTokens, heads.query_width());
    check(op, {.qkv = qkv, .offsets = offsets, .y = y, .logsumexp = logsumexp, .sinks = sinks},
          kExpertsTolerance);
    check(AttentionBackwardOp{op},
          {qkv, offsets, nullptr, y, logsumexp, dy, output(kTokens, heads.total_width())}, kExpertsTolerance);
    check(SinksBackwardOp{}, {sinks, y, logsumexp, dy, floats(1, heads.query)}, kExpertsTolerance);

    // A prompt, and then one token, whose keys a GPU splits among blocks.
    Operand* cache = keep({Role::activation, 2, 2 * heads.key_value_width() * kPageTokens});
    cache->dense = cache->opaque = true;
    cache->dtype = backend().cache_type(heads, compute_dtype());
    for (const auto& [first, count] : {std::pair{0, kTokens}, {kTokens, 1}}) {
      std::vector<int32_t> positions(count);
      std::iota(positions.begin(), positions.end(), first);
      check(CachedAttentionOp{op},
            {.qkv = activation(count, heads.total_width()),
             .offsets = indices({0, count}),
             .positions = indices(positions),
             .page_offsets = indices({0, 2}),
             .pages = indices({1, 0}),
             .cache = cache,
             .y = output(count, heads.query_width()),
             .sinks = sinks},
            kExpertsTolerance);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Experts, testing::ValuesIn(subjects()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace lathe
