// The gated delta rule on every backend and instruction set present.
#include <cmath>
#include <numeric>

#include "backends/conformance.h"
#include "ops/nn/delta_rule.h"

namespace lathe {
namespace {

struct DeltaCase {
  const char* name;
  DeltaHeads heads;
  std::vector<int32_t> lengths;
  std::vector<float> a_log;  // of each value head
  float gate_stddev = 1;
  bool trains_parameters = true;
};

// A result goes through about three sums, over a key, a value and the tokens that the state remembers. Each
// of their terms adds an independent rounding error of 2^-24, and the worst element is four deviations out.
// A state's errors do not grow, because no step lengthens it. The RMS norm then divides by the length of o,
// which for the unluckiest token is some tens of times smaller than the terms that cancelled in it.
double delta_tolerance(const DeltaHeads& heads, int64_t tokens) {
  constexpr double kDeviations = 4, kCancellation = 32;
  const auto terms = static_cast<double>(heads.key_width + heads.value_width + tokens);
  return kDeviations * kCancellation * std::sqrt(terms) * 0x1p-24;
}

// Large enough to bound how far the norm can magnify a short o, and so to be tested itself.
constexpr float kDeltaEpsilon = 1e-4f;

TEST_P(Conformance, DeltaRule) {
  // With one or two key heads, the CPU's three threads cannot each have a set of states.
  const DeltaCase cases[] = {{"no tokens", {1, 1, 4, 4}, {}, {0}},
                             {"around the ends of chunks", {1, 2, 5, 7}, {1, 31, 33, 0, 64, 2}, {-4, -1}},
                             {"a long memory", {3, 3, 9, 3}, {101, 32}, {-7, -5, -3}},
                             {"strong decay", {1, 3, 6, 10}, {70}, {9, 3, -2}, 4},
                             {"whole tiles", {1, 1, 128, 128}, {3}, {-2}, 1, false},
                             {"partial tiles", {1, 1, 19, 70}, {66}, {-3}}};
  for (const DeltaCase& k : cases) {
    SCOPED_TRACE(k.name);
    const DeltaHeads& heads = k.heads;
    std::vector<int32_t> offsets(k.lengths.size() + 1);
    std::partial_sum(k.lengths.begin(), k.lengths.end(), offsets.begin() + 1);
    const int64_t tokens = offsets.back(), width = heads.values_width();
    const double tolerance = delta_tolerance(heads, tokens);
    const DeltaRuleOp op{heads, kDeltaEpsilon};
    const Case<DeltaRuleOp> t{.qkv = activation(tokens, heads.qkv_width()),
                              .gates = activation(tokens, heads.gates_width(), k.gate_stddev),
                              .a_log = floats(k.a_log),
                              .dt_bias = floats(1, heads.value),
                              .norm_weight = floats(1, heads.value_width),
                              .offsets = indices(offsets),
                              .y = output(tokens, width),
                              .outputs = output(tokens, width, Operand::Role::f32),
                              .deltas = output(tokens, width, Operand::Role::f32)};
    check(op, t, tolerance);
    const auto gradient = [&](int64_t cols) { return k.trains_parameters ? floats(1, cols) : nullptr; };
    check(DeltaRuleBackwardOp{op},
          {t.qkv, t.gates, t.a_log, t.dt_bias, t.norm_weight, t.offsets, t.outputs, t.deltas,
           activation(tokens, width), output(tokens, heads.qkv_width()), output(tokens, heads.gates_width()),
           gradient(heads.value), gradient(heads.value), gradient(heads.value_width)},
          tolerance);
  }
}

TEST_P(Conformance, DeltaRuleOverStates) {
  const DeltaHeads heads{2, 4, 6, 9};
  const DeltaRuleOp op{heads, kDeltaEpsilon};
  // A new sequence, whose slot holds NaN; one token; more than a chunk; and a filler with a row but no
  // tokens.
  Operand* state = keep(*floats(4, op.state_width()));
  std::fill_n(state->values.begin() + 2 * op.state_width(), op.state_width(), NAN);
  std::vector<int32_t> positions{0, 1, 7};
  for (int32_t i = 0; i < 35; ++i) positions.push_back(1 + i);
  positions.push_back(0);
  const int64_t rows = std::ssize(positions);
  check(op,
        {.qkv = activation(rows, heads.qkv_width()),
         .gates = activation(rows, heads.gates_width()),
         .a_log = floats({-5, -2, 0, 3}),
         .dt_bias = floats(1, heads.value),
         .norm_weight = floats(1, heads.value_width),
         .offsets = indices({0, 2, 3, 38, 38}),
         .positions = indices(positions),
         .slots = indices({2, 3, 0, 0}),
         .state = state,
         .y = activation(rows, heads.values_width())},
        delta_tolerance(heads, rows));
}

}  // namespace
}  // namespace lathe
