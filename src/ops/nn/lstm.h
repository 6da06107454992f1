#pragma once

#include <string_view>

#include "ops/operands.h"

namespace lathe {

// One direction of one layer, as torch.nn.LSTM defines it. With H hidden units and P outputs, each step is
//   [i | f | g | o] = x * weight_ih^T + bias_ih + h * weight_hh^T + bias_hh     weight_hh: [4H, P]
//   c = sigmoid(f) * c + sigmoid(i) * tanh(g)
//   y = h = sigmoid(o) * tanh(c), times weight_hr^T if there is one             weight_hr: [P, H]
// Sequence s is tokens [offsets[s], offsets[s + 1]), at least one and at most Limits::sequence_length. Token
// i is in row rows[i] of every operand that has a row for each token, or without `rows` in row i.
//
// Only x, offsets, weight_ih, weight_hh and y are required. The rest come in pairs or groups:
//   h0, c0, hn, cn   f32 [sequences, P or H]: the states before the first step (else zero) and after the last
//   gates, cells     f32 [tokens, 4H or H]: the activated gates and c, which backward needs
//   cache            f32 [pages, kPageTokens * (P + H)], paged as CachedAttentionOp's. It keeps [h | c] of
//   each
//                    position, and a sequence starts from the position before its first. A sequence that only
//                    pads a recorded step has a row but no tokens.
struct LstmOp {
  // Of the matmul with weight_ih. The recurrence, weight_hh and weight_hr have the type of activations.
  DType compute_dtype = DType::f32;
  bool reverse = false;  // from each sequence's last token to its first; never with a cache

  static constexpr std::string_view kName = "lstm";
  template <class T>
  struct Operands {
    Read<T> x, offsets, rows;
    Weight<T> weight_ih;
    RecurrentWeight<T> weight_hh, weight_hr;
    Read<T> bias_ih, bias_hh, h0, c0, positions, page_offsets, pages;
    Updated<T> cache;
    Written<T> y, gates, cells, hn, cn;
  };
};

// Each gradient but dy is optional, and those of states are f32. `weight_ih` is present only with dx, and `x`
// only with d_weight_ih. The matmuls for dx and for the weights' gradients use the forward's compute dtype.
struct LstmBackwardOp {
  LstmOp forward;

  static constexpr std::string_view kName = "lstm_backward";
  template <class T>
  struct Operands {
    Read<T> x, offsets, rows;
    BackwardWeight<T> weight_ih;
    BackwardRecurrentWeight<T> weight_hh, weight_hr;
    Read<T> h0, c0, y, gates, cells, dy, d_hn, d_cn;
    Written<T> dx, d_h0, d_c0;
    WeightGradient<T> d_weight_ih, d_weight_hh, d_weight_hr;
    Updated<T> d_bias_ih, d_bias_hh;
  };
};

}  // namespace lathe
