#pragma once

#include <cstdint>
#include <string_view>

#include "ops/operands.h"

// The router of a mixture of experts. Each token has `top` slots, numbered token * top + rank, and each slot
// chooses an expert. The "routed rows" are all the slots, sorted by expert and then by token, so no token is
// dropped and no expert's rows are padded. Indices and gates are dense.
namespace lathe {

template <class Index>
struct Routes {
  Index rows;    // [tokens, top]: each slot's routed row
  Index slots;   // [tokens * top, 1]: each routed row's slot
  Index bounds;  // [experts + 1, 1]: expert e has the routed rows [bounds[e], bounds[e + 1])
};

// Chooses each token's `top` largest logits, the largest first, and the lower expert among equals. Its gates
// are their probabilities in a softmax over all the experts or, with `renormalise`, over the chosen ones. A
// row of NaN still gets valid experts.
// logits: [tokens, experts]. gates: f32, and choices: [tokens, top]. logsumexp: f32 [tokens, 1], over all.
struct RouteOp {
  int64_t top = 1;
  bool renormalise = false;
  float balance_weight = 0;  // of the balance loss in training

  static constexpr std::string_view kName = "route";
  template <class T>
  struct Operands {
    Read<T> logits;
    Written<T> gates, choices, logsumexp;
    Routes<Written<T>> routes;
  };
};

// d_probabilities is optional: f32 [1, experts], a further gradient of every token's softmax over all.
struct RouteBackwardOp {
  RouteOp forward;

  static constexpr std::string_view kName = "route_backward";
  template <class T>
  struct Operands {
    Read<T> logits, gates, choices, logsumexp, d_gates, d_probabilities;
    Written<T> d_logits;
  };
};

// load = earlier + this layer's. Both are f32 [2, experts]: how many slots chose each expert, and the sum of
// its probabilities. `earlier` is optional.
struct ExpertLoadOp {
  static constexpr std::string_view kName = "expert_load";
  template <class T>
  struct Operands {
    Read<T> logits, logsumexp, bounds, earlier;
    Written<T> load;
  };
};

// The Switch Transformer's load-balancing loss, as transformers pools it over layers. With n the tokens of
// all layers, loss = experts * sum_e (load[0, e] / n) * (load[1, e] / n). It counts once for each scored row:
//   total += scored rows * loss
//   d_probabilities = the gradient of weight * sum|scale| * loss
// `scale` is the f32 scale of each scored row's own loss.
struct BalanceLossOp {
  int64_t top = 1;
  float weight = 0;

  static constexpr std::string_view kName = "balance_loss";
  template <class T>
  struct Operands {
    Read<T> load, scale;
    Updated<T> total;
    Written<T> d_probabilities;
  };
};

}  // namespace lathe
