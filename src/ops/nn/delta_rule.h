#pragma once

#include <cstdint>
#include <string_view>

#include "ops/operands.h"

namespace lathe {

// The heads of a gated delta net. Each query and key head serves group() consecutive value heads.
struct DeltaHeads {
  int64_t key = 0, value = 0;
  int64_t key_width = 0, value_width = 0;

  constexpr int64_t group() const { return value / key; }
  constexpr int64_t keys_width() const { return key * key_width; }
  constexpr int64_t values_width() const { return value * value_width; }
  constexpr int64_t state_size() const { return key_width * value_width; }

  // Where a value head's inputs start in a row [queries | keys | values].
  constexpr int64_t qkv_width() const { return 2 * keys_width() + values_width(); }
  constexpr int64_t query_column(int64_t head) const { return head / group() * key_width; }
  constexpr int64_t key_column(int64_t head) const { return keys_width() + query_column(head); }
  constexpr int64_t value_column(int64_t head) const { return 2 * keys_width() + head * value_width; }

  // The same in a row [z | b | a], where z is laid out as the outputs are.
  constexpr int64_t gates_width() const { return values_width() + 2 * value; }
  constexpr int64_t b_column(int64_t head) const { return values_width() + head; }
  constexpr int64_t a_column(int64_t head) const { return values_width() + value + head; }
};

// The gated delta rule of Qwen3.5, with the norms and gates around it. Each value head has a state S,
// [key_width, value_width], which is zero at the start of a sequence. For each token, in f32:
//   q = q / sqrt((q . q + kL2Epsilon) * key_width)       k = k / sqrt(k . k + kL2Epsilon)
//   S = S * exp(-exp(a_log) * softplus(a + dt_bias))
//   delta = sigmoid(b) * (v - S^T k)
//   S = S + k delta^T
//   o = S^T q
//   y = rms_norm(o) * norm_weight * silu(z)
// Sequence s is rows [offsets[s], offsets[s + 1]). These two groups of operands are optional:
//   positions, slots, state   sequence s continues from row slots[s] of `state` unless its first position is
//                             0, and leaves its last states there: f32 [value heads, key_width, value_width]
//   outputs, deltas           f32 [tokens, values_width]: each o and delta, which backward needs
struct DeltaRuleOp {
  static constexpr float kL2Epsilon = 1e-6f;

  DeltaHeads heads;
  float epsilon = 0;  // of the RMS norm

  int64_t state_width() const { return heads.value * heads.state_size(); }
  // The three products with the state. What chunking adds to them is not counted.
  int64_t token_flops() const { return 6 * state_width(); }

  static constexpr std::string_view kName = "delta_rule";
  template <class T>
  struct Operands {
    Read<T> qkv, gates, a_log, dt_bias, norm_weight, offsets, positions, slots;
    Updated<T> state;
    Written<T> y, outputs, deltas;
  };
};

// No state is saved for it, because the keys and deltas give the states back with one product. The gradients
// of the three parameters are optional.
struct DeltaRuleBackwardOp {
  DeltaRuleOp forward;

  int64_t token_flops() const { return 2 * forward.token_flops(); }

  static constexpr std::string_view kName = "delta_rule_backward";
  template <class T>
  struct Operands {
    Read<T> qkv, gates, a_log, dt_bias, norm_weight, offsets, outputs, deltas, dy;
    Written<T> d_qkv, d_gates;
    Updated<T> d_a_log, d_dt_bias, d_norm_weight;
  };
};

}  // namespace lathe
