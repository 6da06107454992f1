// Every op, forward and backward, on every backend and instruction set present, at awkward sizes.
#include "backends/conformance.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/random.h"
#include "ops/ops.h"

namespace lathe {
namespace {

using Role = Operand::Role;

constexpr double kEpsilon = 0x1p-23;
// A handful of f32 operations on each element.
constexpr double kElementwise = 8 * kEpsilon;
// Rounding errors in a sum of k terms grow like a random walk; four standard deviations cover every element
// of a test.
double sum_of(int64_t k) { return kElementwise + 4 * std::sqrt(static_cast<double>(k)) * kEpsilon; }

constexpr int64_t kAnyKey = int64_t{1} << 31;

std::vector<int32_t> offsets_of(const std::vector<int32_t>& lengths) {
  std::vector<int32_t> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

TEST_P(Conformance, Embedding) {
  for (const DType stored : {DType::f32, DType::bf16, DType::f16}) {
    const int64_t rows = pick({1, 37, 300}), width = pick({3, 64, 131});
    const Operand* ids = random_indices(rows, 19);
    check(EmbeddingOp{}, {ids, weight(19, width, {stored}, 1), output(rows, width)}, 0);
    const Form of_head = backend().weight_form(WeightUse::matmul, stored, compute_dtype());
    check(EmbeddingOp{}, {random_indices(rows, 150), weight(150, width, of_head, 1), output(rows, width)}, 0);
    check(EmbeddingBackwardOp{}, {ids, activation(rows, width), floats(19, width)}, sum_of(rows));
  }
  check(EmbeddingOp{}, {indices({0, 3, 8}), activation(9, 21), output(3, 21)}, 0);
  check(ScatterRowsOp{}, {indices({0, 3, 8}), activation(3, 21), output(10, 21)}, 0);
  check(ScatterRowsOp{}, {indices({}), activation(0, 21), output(4, 21)}, 0);
}

TEST_P(Conformance, AddAndDropout) {
  for (const int64_t width : {1, 17, 64, 333}) {
    const int64_t rows = pick({1, 70});
    check(AddOp{}, {activation(rows, width), activation(rows, width), output(rows, width)}, kElementwise);
    check(DropoutOp{{0.3f, 5}}, {activation(rows, width), random_indices(rows, kAnyKey), output(rows, width)},
          kElementwise);
  }
}

TEST_P(Conformance, Norm) {
  for (int round = 0; round < 16; ++round) {
    const int64_t rows = pick({0, 1, 33, 70}), width = pick({5, 16, 63, 576, 4100});
    const bool layer = round & 1, residual = round & 2, trained = round & 4;
    const NormOp op{layer ? NormKind::layer : NormKind::rms, 1e-5f};
    const Operand *x = activation(rows, width, 3), *weight = floats(1, width);
    check(op,
          {x, residual ? activation(rows, width) : nullptr, weight, layer ? floats(1, width) : nullptr,
           residual ? output(rows, width) : nullptr, output(rows, width)},
          sum_of(width));
    check(NormBackwardOp{op},
          {x, weight, activation(rows, width), residual ? activation(rows, width) : nullptr,
           output(rows, width), trained ? floats(1, width) : nullptr,
           trained && layer ? floats(1, width) : nullptr},
          sum_of(width + rows));
  }
}

// Wider than a GPU block holds in registers, and with more rows than the smaller GPUs have blocks.
TEST_P(Conformance, NormOfVeryWideRows) {
  constexpr int64_t kRows = 11, kWidth = 8300;
  const NormOp op{NormKind::layer, 1e-5f};
  const Operand *x = activation(kRows, kWidth, 3), *weight = floats(1, kWidth);
  check(
      op,
      {x, activation(kRows, kWidth), weight, floats(1, kWidth), output(kRows, kWidth), output(kRows, kWidth)},
      sum_of(kWidth));
  check(NormBackwardOp{op},
        {x, weight, activation(kRows, kWidth), activation(kRows, kWidth), output(kRows, kWidth),
         floats(1, kWidth), floats(1, kWidth)},
        sum_of(kWidth + kRows));
}

TEST_P(Conformance, HeadNorm) {
  for (const Heads& heads : {Heads{4, 2, 12}, Heads{3, 1, 64}, Heads{2, 2, 128}}) {
    const int64_t rows = pick({1, 41}), width = heads.total_width();
    const bool trained = heads.width != 64;
    const Operand *qkv = activation(rows, width), *query = floats(1, heads.width),
                  *key = floats(1, heads.width);
    check(HeadNormOp{heads, 1e-6f}, {qkv, query, key, output(rows, width)}, sum_of(heads.width));
    check(HeadNormBackwardOp{{heads, 1e-6f}},
          {qkv, query, key, activation(rows, width), output(rows, width),
           trained ? floats(1, heads.width) : nullptr, trained ? floats(1, heads.width) : nullptr},
          sum_of(rows * heads.query + heads.width));
  }
}

// Neighbouring far positions would collapse together if they passed through 16 bits.
TEST_P(Conformance, RopeKeepsFarPositionsApart) {
  for (const Heads& heads : {Heads{4, 2, 6}, Heads{3, 1, 64}, Heads{1, 1, 80}}) {
    RopeTableOp op{.scale = 1.25f};
    for (int64_t j = 0; j < heads.width; j += 2)
      op.frequencies.push_back(std::pow(1e4, -static_cast<double>(j) / heads.width));
    const Operand* table = output(6, heads.width, Role::f32);
    check(op, {indices({0, 256, 257, 8190, 8191, 1000001}), table}, kElementwise);
    for (const bool inverse : {false, true}) {
      check(RopeOp{heads, inverse},
            {activation(6, heads.total_width()), table, output(6, heads.total_width())}, kElementwise);
    }
  }
}

TEST_P(Conformance, Activation) {
  for (const Activation function :
       {Activation::silu, Activation::gelu_tanh, Activation::gelu, Activation::relu}) {
    for (const float stddev : {1.0f, 60.0f}) {
      for (const bool gated : {false, true}) {
        const int64_t rows = pick({3, 20}), width = pick({7, 64, 1001}), full = gated ? 2 * width : width;
        const Operand* x = activation(rows, full, stddev);
        check(ActivationOp{function, gated}, {x, output(rows, width)}, kElementwise);
        check(ActivationBackwardOp{{function, gated}}, {x, activation(rows, width), output(rows, full)},
              2 * kElementwise);
      }
    }
  }
}

TEST_P(Conformance, Attention) {
  struct Shape {
    Heads heads;
    int64_t window;
    float dropout;
    std::vector<int32_t> lengths;
  };
  for (const Shape& shape :
       std::vector<Shape>{{{3, 1, 64}, 0, 0, {1, 17, 0, 130}},
                          {{2, 2, 10}, 0, 0, {64, 65, 400}},
                          {{4, 2, 24}, 70, 0, {200, 3}},
                          {{2, 1, 128}, 5, 0, {75}},
                          {{4, 2, 16}, 0, 0.2f, {140, 9}},
                          {{7, 1, 8}, 64, 0, {131}},
                          {{2, 1, 200}, 0, 0, {40, 3}},
                          // Tiles that need no mask: in a window, with dropout, in wide heads.
                          {{1, 1, 128}, 150, 0, {260}},
                          {{2, 1, 96}, 0, 0, {130}},
                          {{3, 1, 80}, 0, 0.2f, {131}},
                          {{1, 1, 256}, 0, 0.1f, {70}},
                          // Heads too wide for a GPU's tiles.
                          {{4, 2, 512}, 0, 0, {9, 0, 5}},
                          {{1, 1, 300}, 4, 0, {12}},
                          // One key decides whether a tile needs its mask.
                          {{1, 1, 8}, 127, 0, {192}},
                          {{1, 1, 8}, 128, 0, {192}},
                          // Rows that start at odd elements.
                          {{3, 1, 67}, 0, 0, {130}},
                          {{1, 1, 131}, 0, 0, {66}},
                          {{1, 1, 64}, 0, 0, std::vector<int32_t>(131, 2)},
                          {{2, 1, 8}, 0, 0, {}}}) {
    const Heads& heads = shape.heads;
    const AttentionOp op{
        heads, 1 / std::sqrt(static_cast<float>(heads.width)), shape.window, {shape.dropout, 3}};
    const Operand* offsets = indices(offsets_of(shape.lengths));
    const int64_t rows = offsets->indices.back();
    const Operand *qkv = activation(rows, heads.total_width(), 1.5f),
                  *keys = op.dropout ? random_indices(rows, kAnyKey) : nullptr;
    const Operand *y = output(rows, heads.query_width()), *logsumexp = output(rows, heads.query, Role::f32);
    check(op, {qkv, offsets, keys, y, logsumexp}, sum_of(rows + heads.width));
    check(AttentionBackwardOp{op},
          {qkv, offsets, keys, y, logsumexp, activation(rows, heads.query_width()),
           output(rows, heads.total_width())},
          sum_of(rows + heads.width));
  }
}

TEST_P(Conformance, CachedAttention) {
  for (const AttentionOp& op :
       {AttentionOp{{3, 1, 64}, 0.125f}, AttentionOp{{4, 2, 10}, 0.3f, 70}, AttentionOp{{2, 2, 128}, 0.1f},
        AttentionOp{{1, 1, 136}, 0.1f, 100}, AttentionOp{{2, 1, 512}, 0.05f, 6}}) {
    const Heads& heads = op.heads;
    const Operand* cache = keep({.role = Role::activation,
                                 .rows = 9,
                                 .cols = 2 * heads.key_value_width() * kPageTokens,
                                 .dense = true,
                                 .opaque = true,
                                 .dtype = backend().cache_type(heads, compute_dtype())});
    const Operand *page_offsets = indices({0, 5, 8}), *pages = indices({7, 2, 5, 0, 8, 1, 6, 3});
    int32_t lengths[2] = {};
    for (const std::vector<int32_t>& added :
         {std::vector{1, 62}, {0, 1}, {1, 1}, {200, 1}, {1, 70}, {3, 0}, {1, 1}}) {
      std::vector<int32_t> positions;
      for (const int s : {0, 1}) {
        for (int i = 0; i < added[s]; ++i) positions.push_back(lengths[s]++);
      }
      const int64_t rows = std::ssize(positions);
      check(CachedAttentionOp{op},
            {activation(rows, heads.total_width()), indices(offsets_of(added)), indices(positions),
             page_offsets, pages, cache, output(rows, heads.query_width())},
            sum_of(256 + heads.width));
    }
  }
}

TEST_P(Conformance, PrefixAttention) {
  struct Shape {
    Heads heads;
    int64_t rows, length;
    bool first_layer;
  };
  for (const Shape& s : {Shape{{3, 1, 64}, 35, 10, false},
                         {{2, 2, 10}, 131, 3, false},
                         {{4, 2, 70}, 1, 37, true},
                         {{2, 1, 256}, 3, 11, false},
                         {{1, 1, 8}, 5, 1, false}}) {
    const PrefixAttentionOp op{s.heads, 1 / std::sqrt(static_cast<float>(s.heads.width))};
    const int64_t total = s.heads.total_width(), width = s.heads.query_width();
    const Operand *qkv = activation(s.rows, total, 1.5f), *prefix = activation(s.length, total),
                  *gate = floats(1, s.heads.query);
    check(op, {qkv, prefix, gate, activation(s.rows, width), output(s.rows, width)},
          sum_of(s.length + s.heads.width));
    check(
        PrefixAttentionBackwardOp{op},
        {qkv, prefix, gate, activation(s.rows, width), s.first_layer ? nullptr : activation(s.rows, total),
         s.first_layer ? nullptr : output(s.rows, total), output(s.length, total), floats(1, s.heads.query)},
        sum_of(s.rows * s.heads.width));
  }
}

TEST_P(Conformance, RescaleAndAccumulate) {
  for (const int64_t width : {1, 17, 64, 333}) {
    const int64_t rows = pick({1, 10, 70});
    const Operand *x = activation(rows, width), *scale = floats(1, width), *bias = floats(1, width);
    check(RescaleOp{}, {x, scale, bias, output(rows, width)}, kElementwise);
    check(RescaleOp{}, {floats(rows, width), scale, bias, output(rows, width, Role::f32)}, kElementwise);
    check(RescaleBackwardOp{},
          {x, scale, bias, activation(rows, width), output(rows, width), floats(1, width), floats(1, width)},
          sum_of(rows));
    check(AccumulateOp{}, {x, floats(rows, width)}, kElementwise);
  }
}

TEST_P(Conformance, Linear) {
  struct Shape {
    int64_t rows, in, out;
  };
  int round = 0;
  for (const Shape& s : {Shape{1, 64, 200},
                         {1, 801, 130},
                         {2, 33, 257},
                         {3, 48, 192},
                         {4, 1, 5},
                         {5, 40, 1},
                         {7, 129, 97},
                         {0, 8, 8},
                         {13, 4200, 24},
                         {9, 24, 4200},
                         {200, 32, 80},
                         {530, 17, 70},
                         {50, 70, 530},
                         {1600, 9, 12},
                         {4, 2056, 37}}) {
    for (const DType stored : {DType::f32, DType::bf16, DType::f16}) {
      const bool plain = ++round % 4 == 0, trained = stored == DType::f32;
      const auto form = [&](WeightUse use) {
        const Form best = backend().weight_form(use, stored, compute_dtype());
        return plain ? Form{best.dtype} : best;
      };
      const LinearOp op{compute_dtype()};
      const Operand *x = activation(s.rows, s.in), *w = weight(s.out, s.in, form(WeightUse::matmul), 0.1f);
      check(op,
            {.x = x,
             .weight = w,
             .bias = round % 2 ? floats(1, s.out) : nullptr,
             .y = output(s.rows, s.out, round % 5 ? Role::activation : Role::f32)},
            sum_of(s.in));
      check(LinearBackwardOp{op},
            {.x = trained ? x : nullptr,
             .weight = same_weight(w, form(WeightUse::backward_matmul)),
             .dy = activation(s.rows, s.out),
             .dx = output(s.rows, s.in),
             .d_weight = trained ? floats(s.out, s.in) : nullptr,
             .d_bias = trained ? floats(1, s.out) : nullptr},
            sum_of(s.out + s.rows));
    }
  }
}

// Loss scaling relies on this.
TEST_P(Conformance, OnlyFp16LosesGradientsOutsideItsRange) {
  constexpr int64_t kRows = 3, kWidth = 24;
  const auto gradients = [&](float upstream) {
    const auto filled = [&](int64_t rows, float value) {
      return keep({Role::activation, rows, kWidth, std::vector<float>(rows * kWidth, value)});
    };
    const Operand* d_weight =
        keep({Role::f32, kWidth, kWidth, std::vector<float>(kWidth * kWidth), {}, {}, true});
    check(LinearBackwardOp{{compute_dtype()}},
          {.x = filled(kRows, 1), .dy = filled(kRows, upstream), .d_weight = d_weight}, 0);
    return values(d_weight);
  };
  const auto all = [](float value) { return std::vector<float>(kWidth * kWidth, value); };
  const bool fp16 = compute_dtype() == DType::f16;
  EXPECT_EQ(gradients(0x1p16f), all(fp16 ? INFINITY : kRows * 0x1p16f));
  EXPECT_EQ(gradients(0x1p15f), all(kRows * 0x1p15f));
  EXPECT_EQ(gradients(0x1p-24f), all(kRows * 0x1p-24f));
  EXPECT_EQ(gradients(0x1p-25f), all(fp16 ? 0 : kRows * 0x1p-25f));
}

TEST_P(Conformance, LinearWithLora) {
  for (int round = 0; round < 10; ++round) {
    const bool large = round >= 8;
    const int64_t rows = large ? 270 : pick({1, 26, 77}), in = large ? 280 : pick({20, 64, 211}),
                  rank = pick({1, 8, 19}), out = 272;
    // The columns between the two slices must stay as they are.
    const LinearOp op{compute_dtype(),
                      {rank, {{0, 72, 0, 2}, {104, 168, 72, 0.5f}}, {round & 1 ? 0.25f : 0, 9}}};
    const auto form = [&](WeightUse use) {
      return backend().weight_form(use, use == WeightUse::low_rank ? DType::f32 : DType::bf16,
                                   compute_dtype());
    };
    const Operand *x = activation(rows, in), *w = weight(out, in, form(WeightUse::matmul), 0.1f);
    const Operand *a = weight(2 * rank, in, form(WeightUse::low_rank), 0.1f),
                  *b = weight(rank, 240, form(WeightUse::low_rank), 0.3f);
    const Operand *keys = op.lora.dropout ? random_indices(rows, kAnyKey) : nullptr,
                  *low = output(rows, 2 * rank);
    check(op, {x, w, round & 2 ? floats(1, out) : nullptr, a, b, keys, output(rows, out), low}, sum_of(in));
    const bool first_layer = round & 4;
    check(LinearBackwardOp{op},
          {x, first_layer ? nullptr : same_weight(w, form(WeightUse::backward_matmul)), a, b, keys, low,
           activation(rows, out), first_layer ? nullptr : output(rows, in), nullptr, nullptr,
           floats(2 * rank, in), floats(rank, 240)},
          sum_of(out + rows + in));
  }
}

TEST_P(Conformance, LinearCrossEntropy) {
  struct Shape {
    int64_t rows, width, vocabulary;
    bool gradients, trained;
    bool rescaled = false;
  };
  for (const Shape& s : {Shape{1, 16, 7, true, true},
                         {600, 9, 131, true, true},
                         {20, 32, 5003, true, false},
                         {33, 24, 300, false, false},
                         {8200, 8, 10, true, true},
                         {2, 8, 60001, true, false},
                         {520, 9, 37, true, false, true},
                         {33, 24, 300, false, false, true},
                         {0, 8, 16, true, true}}) {
    const auto form = [&](WeightUse use) {
      return backend().weight_form(use, s.trained ? DType::f32 : DType::bf16, compute_dtype());
    };
    const Operand* w = weight(s.vocabulary, s.width, form(WeightUse::matmul), 0.7f);
    // The logits' gradient enters two matmuls, which round it to the compute dtype; the reference does not.
    const double tolerance =
        sum_of(s.vocabulary + s.rows) + (s.gradients && compute_dtype() != DType::f32 ? 2 * 0x1p-8 : 0);
    const auto by_token = [&](bool wanted, float stddev) {
      return s.rescaled && wanted ? floats(1, s.vocabulary, stddev) : nullptr;
    };
    check(LinearCrossEntropyOp{compute_dtype()},
          {activation(s.rows, s.width), w,
           s.gradients ? same_weight(w, form(WeightUse::backward_matmul)) : nullptr,
           random_indices(s.rows, s.vocabulary), s.gradients ? floats(s.rows, 1, 0.25f) : nullptr,
           output(s.rows, 1, Role::f32), s.gradients ? output(s.rows, s.width) : nullptr,
           s.trained ? floats(s.vocabulary, s.width, 0.01f) : nullptr, by_token(true, 0.5f),
           by_token(true, 1), by_token(s.gradients, 0.01f), by_token(s.gradients, 0.01f)},
          tolerance);
  }
}

TEST_P(Conformance, Sample) {
  for (const int64_t vocabulary : {5, 1000, 20011}) {
    constexpr int64_t kSamples = 48;
    Operand* all_params = keep({Role::index,
                                kSamples,
                                SamplingParams::kWords,
                                {},
                                std::vector<int32_t>(kSamples * SamplingParams::kWords),
                                {},
                                true});
    for (int32_t i = 0; i < kSamples; ++i) {
      const auto hundredths = [&](std::initializer_list<int64_t> choices) {
        return static_cast<float>(pick(choices)) / 100;
      };
      const SamplingParams params{i % 3,
                                  static_cast<float>(to_uniform(random_bits(vocabulary, i))),
                                  hundredths({0, 60, 100, 150}),
                                  static_cast<int32_t>(pick({0, 0, 1, 40})),
                                  hundredths({100, 100, 90, 1}),
                                  hundredths({0, 0, 5}),
                                  hundredths({100, 130}),
                                  hundredths({0, 50}),
                                  hundredths({0, 20}),
                                  0,
                                  i % 5,
                                  static_cast<int32_t>(pick({-1, -1, 0, 1, 2}))};
      std::memcpy(&all_params->indices[i * SamplingParams::kWords], &params, sizeof params);
    }
    Operand* logits = keep(*floats(3, vocabulary, 3));
    logits->values[1] = logits->values[4] = 20;  // a tie for the first place
    const auto bias = [](float value) { return std::bit_cast<int32_t>(value); };
    const Operand* seen =
        keep({Role::index, 4, 3, {}, {1, 0, 0, 4, 2, bias(-1.5f), 0, 1, 0, 3, -1, bias(19)}, {}, true});
    // Half of the tokens at random; only the last one; and all but the tie.
    const int64_t words = ceil_div(vocabulary, int64_t{32});
    Operand* masks = keep({Role::index, 3, words, {}, std::vector<int32_t>(3 * words), {}, true});
    for (int64_t w = 0; w < words; ++w) {
      masks->indices[w] = static_cast<int32_t>(random_bits(vocabulary, w, 1) | 1);
      masks->indices[2 * words + w] = w == 0 ? ~0b10010 : -1;
    }
    masks->indices[2 * words - 1] = static_cast<int32_t>(1u << (vocabulary - 1) % 32);
    const Operand* tokens = keep({.role = Role::index, .rows = kSamples, .cols = 1, .dense = true});
    check(SampleOp{}, {logits, all_params, seen, masks, tokens, output(kSamples, 3, Role::f32)},
          sum_of(1024));
  }
}

TEST_P(Conformance, Optimizer) {
  for (const int64_t count : {3, 70001}) {
    const Operand *weights = floats(1, count), *mean = floats(std::vector<float>(count)),
                  *variance = floats(std::vector<float>(count));
    for (const int64_t step : {1, 2, 3}) {
      const Operand *gradients = floats(1, count), *square_sum = floats({step == 2 ? INFINITY : 0});
      if (step != 2) check(SumOp{true}, {gradients, square_sum}, sum_of(1024));
      check(AdamWOp{0.01f, 0.9f, 0.95f, 1e-8f, 0.1f, step == 1 ? 1.0f : 0, step, count / 3,
                    step == 3 ? 0.25f : 1},
            {square_sum, weights, gradients, mean, variance}, 2 * sum_of(1024));
    }
    check(SumOp{}, {floats(count, 1), floats({1000})}, sum_of(count));
  }
}

TEST_P(Conformance, DerivePlainCopies) {
  for (const DType from : {DType::f32, DType::bf16, DType::f16}) {
    for (const DType to : {DType::f32, DType::bf16, DType::f16}) {
      check(DeriveOp{},
            {weight(7, 33, {from}, 1),
             keep({.role = Role::weight, .rows = 7, .cols = 33, .form = {to}, .dense = true})},
            0);
    }
  }
}

}  // namespace
}  // namespace lathe
