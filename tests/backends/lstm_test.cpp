// The LSTM's ops on every backend and instruction set present.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/conformance.h"
#include "core/random.h"
#include "ops/nn/attention.h"
#include "ops/nn/lstm.h"

namespace lathe {
namespace {

using Role = Operand::Role;

struct LstmCase {
  int64_t input, hidden, projection;
  std::vector<int32_t> lengths;
  bool reverse = false, states = false, bias = true, scattered = false, plain = false;
  DType stored = DType::f32;  // weight_ih

  int64_t width() const { return projection > 0 ? projection : hidden; }
  int64_t sequences() const { return std::ssize(lengths); }
  std::vector<int32_t> offsets() const {
    std::vector<int32_t> result(lengths.size() + 1);
    std::partial_sum(lengths.begin(), lengths.end(), result.begin() + 1);
    return result;
  }
};

// A quarter as long as the others for every fifth sequence.
std::vector<int32_t> many_lengths(int count, int32_t length) {
  std::vector<int32_t> lengths(count, length);
  for (int i = 2; i < count; i += 5) lengths[i] = std::max(length / 4, 1);
  return lengths;
}

// Errors fade along a sequence rather than add up. Where matmuls round their inputs, a last-place difference
// in a gate's gradient can move one term of a sum by a whole 16-bit step.
double lstm_tolerance(DType compute_dtype) {
  return compute_dtype == DType::f32 ? 5e-6 : compute_dtype == DType::bf16 ? 0x1p-8 : 0x1p-11;
}

TEST_P(Conformance, Lstm) {
  // Beyond 181 hidden units the CPU's threads share each step, and beyond 128 no GPU keeps f32 weights on
  // chip.
  const LstmCase cases[] = {
      {.input = 3, .hidden = 1, .lengths = {1}, .bias = false},
      {.input = 5,
       .hidden = 19,
       .lengths = {2, 9, 1, 9, 4},
       .reverse = true,
       .states = true,
       .scattered = true},
      {.input = 24, .hidden = 64, .lengths = {7, 3}, .states = true, .stored = DType::bf16},
      {.input = 7, .hidden = 6, .lengths = many_lengths(41, 9), .reverse = true, .plain = true},
      {.input = 9, .hidden = 21, .projection = 5, .lengths = {3, 6, 1}, .states = true, .plain = true},
      {.input = 4, .hidden = 9, .projection = 8, .lengths = many_lengths(14, 4), .reverse = true},
      {.input = 6, .hidden = 190, .lengths = {2, 3}, .states = true, .scattered = true},
      {.input = 3, .hidden = 260, .projection = 130, .lengths = {1, 2}, .reverse = true, .bias = false}};
  for (const LstmCase& k : cases) {
    SCOPED_TRACE(testing::Message() << k.hidden << " hidden units");
    const int64_t tokens = k.offsets().back(), gates = 4 * k.hidden;
    const auto form = [&](WeightUse use, bool recurrent) {
      const Form wanted = recurrent ? backend().weight_form(use, activation_type(), activation_type())
                                    : backend().weight_form(use, k.stored, compute_dtype());
      return k.plain ? Form{wanted.dtype} : wanted;
    };
    const auto matrix = [&](int64_t rows, int64_t cols, bool recurrent) {
      return weight(rows, cols, form(WeightUse::matmul, recurrent), 1 / std::sqrt(static_cast<float>(cols)));
    };
    const auto transposed = [&](const Operand* forward, bool recurrent) {
      return forward ? same_weight(forward, form(WeightUse::backward_matmul, recurrent)) : nullptr;
    };
    const auto state = [&](int64_t cols) { return k.states ? floats(k.sequences(), cols) : nullptr; };
    const auto new_state = [&](int64_t cols) {
      return k.states ? output(k.sequences(), cols, Role::f32) : nullptr;
    };
    const auto bias = [&] { return k.bias ? floats(1, gates) : nullptr; };
    std::vector<int32_t> rows(tokens);
    for (int64_t i = 0; i < tokens; ++i) rows[i] = static_cast<int32_t>(shuffled(i, tokens, 1));

    const LstmOp op{compute_dtype(), k.reverse};
    Case<LstmOp> t{.x = activation(tokens, k.input),
                   .offsets = indices(k.offsets()),
                   .rows = k.scattered ? indices(rows) : nullptr,
                   .weight_ih = matrix(gates, k.input, false),
                   .weight_hh = matrix(gates, k.width(), true),
                   .weight_hr = k.projection > 0 ? matrix(k.projection, k.hidden, true) : nullptr,
                   .bias_ih = bias(),
                   .bias_hh = bias(),
                   .h0 = state(k.width()),
                   .c0 = state(k.hidden),
                   .y = output(tokens, k.width()),
                   .hn = new_state(k.width()),
                   .cn = new_state(k.hidden)};
    const double tolerance = lstm_tolerance(compute_dtype());
    if (k.reverse != k.states) check(op, t, tolerance);
    t.gates = output(tokens, gates, Role::f32);
    t.cells = output(tokens, k.hidden, Role::f32);
    check(op, t, tolerance);
    check(LstmBackwardOp{op},
          {t.x,
           t.offsets,
           t.rows,
           transposed(t.weight_ih, false),
           transposed(t.weight_hh, true),
           transposed(t.weight_hr, true),
           t.h0,
           t.c0,
           t.y,
           t.gates,
           t.cells,
           activation(tokens, k.width()),
           state(k.width()),
           state(k.hidden),
           output(tokens, k.input),
           new_state(k.width()),
           new_state(k.hidden),
           floats(gates, k.input),
           floats(gates, k.width()),
           t.weight_hr ? floats(k.projection, k.hidden) : nullptr,
           bias(),
           bias()},
          tolerance);
  }
}

TEST_P(Conformance, LstmOverCache) {
  constexpr int64_t kInput = 5, kHidden = 11;
  for (const int64_t width : {kHidden, int64_t{4}}) {
    const Form recurrent = backend().weight_form(WeightUse::matmul, activation_type(), activation_type());
    // A new sequence, one that starts a page, one that crosses into another, and a filler without tokens.
    check(LstmOp{compute_dtype()},
          {.x = activation(7, kInput),
           .offsets = indices({0, 2, 3, 6, 6}),
           .weight_ih = weight(4 * kHidden, kInput,
                               backend().weight_form(WeightUse::matmul, DType::f32, compute_dtype()), 0.4f),
           .weight_hh = weight(4 * kHidden, width, recurrent, 0.3f),
           .weight_hr = width < kHidden ? weight(width, kHidden, recurrent, 0.3f) : nullptr,
           .positions = indices({0, 1, 64, 62, 63, 64, 0}),
           .page_offsets = indices({0, 1, 3, 5, 5}),
           .pages = indices({3, 0, 4, 2, 1}),
           .cache = floats(5, kPageTokens * (width + kHidden), 0.3f),
           .y = activation(7, width)},
          lstm_tolerance(compute_dtype()));
  }
}

}  // namespace
}  // namespace lathe
