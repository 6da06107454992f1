#pragma once

#include <cstdint>
#include <string_view>

#include "ops/dropout.h"

// Ops that move rows or work on single elements, under the conventions of ops.h.
namespace lathe {

// y[i] = table[ids[i]]. It also picks the scored rows of an activation.
struct EmbeddingOp {
  static constexpr std::string_view kName = "embedding", kAccess = "rrw";
  template <class T>
  struct Operands {
    T ids, table, y;
  };
};

// d_table[ids[i]] += dy[i]
struct EmbeddingBackwardOp {
  static constexpr std::string_view kName = "embedding_backward", kAccess = "rru";
  template <class T>
  struct Operands {
    T ids, dy, d_table;
  };
};

// y[rows[i]] = x[i], and zero elsewhere. `rows` rises strictly.
struct ScatterRowsOp {
  static constexpr std::string_view kName = "scatter_rows", kAccess = "rrw";
  template <class T>
  struct Operands {
    T rows, x, y;
  };
};

struct AddOp {
  static constexpr std::string_view kName = "add", kAccess = "oow";
  template <class T>
  struct Operands {
    T a, b, y;
  };
};

// Its own backward.
struct DropoutOp {
  Dropout dropout;

  static constexpr std::string_view kName = "dropout", kAccess = "orw";
  template <class T>
  struct Operands {
    T x, row_keys, y;
  };
};

enum class Activation : uint8_t { silu, gelu_tanh, gelu, relu };

// y = f(x), or if gated y = f(gate) * up with x = [gate | up].
struct ActivationOp {
  Activation function = Activation::silu;
  bool gated = false;

  static constexpr std::string_view kName = "activation", kAccess = "rw";
  template <class T>
  struct Operands {
    T x, y;
  };
};

struct ActivationBackwardOp {
  ActivationOp forward;

  static constexpr std::string_view kName = "activation_backward", kAccess = "orw";
  template <class T>
  struct Operands {
    T x, dy, dx;
  };
};

}  // namespace lathe
