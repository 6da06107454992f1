#pragma once

#include <cstdint>
#include <string_view>

// Ops on whole parameters and their gradients, under the conventions of ops.h.
namespace lathe {

// total += the sum of x's elements, or of their squares. Both are f32 and dense.
struct SumOp {
  bool squares = false;

  static constexpr std::string_view kName = "sum", kAccess = "ru";
  template <class T>
  struct Operands {
    T x, total;
  };
};

// total += x, element by element.
struct AccumulateOp {
  static constexpr std::string_view kName = "accumulate", kAccess = "ru";
  template <class T>
  struct Operands {
    T x, total;
  };
};

// One step of AdamW on flat f32 vectors, clipped by the norm sqrt(square_sum). It zeroes the gradients.
// If the norm is not finite, nothing else changes.
struct AdamWOp {
  float learning_rate = 0;
  float beta1 = 0.9f;
  float beta2 = 0.999f;
  float epsilon = 1e-8f;
  float weight_decay = 0;
  float max_norm = 0;        // 0 for no clipping
  int64_t step = 1;          // counted from 1
  int64_t decayed = 0;       // weight decay applies to this many leading elements
  float gradient_scale = 1;  // undoes loss scaling: gradients and norm are multiplied by it first

  static constexpr std::string_view kName = "adamw", kAccess = "ruuuu";
  template <class T>
  struct Operands {
    T square_sum, weights, gradients, mean, variance;
  };
};

// Makes a copy of a plain weight in the type and layout of `copy`.
struct DeriveOp {
  static constexpr std::string_view kName = "derive", kAccess = "rw";
  template <class T>
  struct Operands {
    T weight, copy;
  };
};

// A move of a parameter or its gradient between ranks. The parameter store runs it; no backend has a kernel
// for it. A buffer holds one shard for each rank: the actions that make one write `fresh`.
struct ShardOp {
  enum class Action : uint8_t {
    gather,   // starts to fill a buffer with the parameter
    arrive,   // waits for that
    clear,    // zeroes a buffer for the gradient
    reduce,   // starts to sum a gradient over the ranks
    collect,  // waits for that, and adds this rank's part to its shard
  };

  Action action = Action::gather;
  int32_t parameter = 0;

  static constexpr std::string_view kName = "shard", kAccess = "wu";
  template <class T>
  struct Operands {
    T fresh, buffer;
  };
};

}  // namespace lathe
