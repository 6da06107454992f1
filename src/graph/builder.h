#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "ops/nn/activation.h"
#include "ops/nn/attention.h"
#include "ops/nn/heads.h"
#include "ops/nn/norm.h"
#include "ops/nn/rope.h"

// The functions in which models are written. Scope names are the tensor names of the model's checkpoints.
namespace lathe {

struct Scope {
  Graph& graph;
  std::string name;
  int32_t block = -1;

  Scope operator/(const std::string& part) const {
    return {graph, name.empty() ? part : name + "." + part, block};
  }
  // One of a stack of blocks, which are the units of recomputation.
  Scope operator[](int64_t index) const {
    return {graph, name + "." + std::to_string(index), static_cast<int32_t>(index)};
  }
};

// Appends an op. The functions below do that for the usual ones.
template <class Kind>
void emit(const Scope& s, const Kind& op, const OperandsOf<Kind, Value>& operands) {
  s.graph.nodes.push_back(Node{.name = s.name, .block = s.block}.with(op, operands));
}

struct LinearStyle {
  float init_std = 0.02f;  // of the initial weights
  bool bias = false;
  bool stored_transposed = false;
};

struct Slice {
  std::string name;
  int64_t width;
};

// What a norm multiplies by: its weight w, 1 + w, or nothing.
enum class NormWeight : uint8_t { plain, plus_one, none };

struct NormStyle {
  NormKind kind = NormKind::rms;
  float epsilon = 1e-6f;
  NormWeight weight = NormWeight::plain;
  int64_t group = 0;  // as in NormOp
};

struct HeadNormStyle {
  float epsilon = 1e-6f;
  NormWeight weight = NormWeight::plain;  // plain or plus_one
  bool across_heads = false;              // one norm of all the queries, and one of all the keys
  bool norms_values = false;              // each value head too, without a weight
};

// `count` runs of `width` columns of a value, each `step` after the last.
struct Columns {
  Value value;
  int64_t first = 0, width = 0;
  int64_t count = 1, step = 0;
};

// A parameter [1, width], whose tensor is named by the scope.
Value vector_parameter(const Scope& s, int64_t width, float initial);

// A parameter [rows, width] that embedding() and logits() may share.
int32_t table(const Scope& s, int64_t rows, int64_t width, float init_std);
Value embedding(const Scope& s, int32_t table, Input indices);

Value linear(const Scope& s, Value x, int64_t width, const LinearStyle& style);
// One matrix, whose slices are separate tensors in checkpoints. Their outputs lie side by side.
Value linear_group(const Scope& s, Value x, const std::vector<Slice>& slices, const LinearStyle& style);

// A layer norm has a bias; an RMS norm has none.
Value norm(const Scope& s, Value x, const NormStyle& style);
Value head_norm(const Scope& query, const Scope& key, Value qkv, const Heads& heads,
                const HeadNormStyle& style);

Value rope_table(const Scope& s, const RopeTableOp& op);
// Rotates as many columns of each head as the table has.
Value rope(const Scope& s, Value qkv, Value table, const Heads& heads);
Value attention(const Scope& s, Value qkv, AttentionOp op, float dropout, Value sinks = {});

struct LstmStyle {
  int64_t hidden = 0;
  int64_t projection = 0;  // the width of the output, if it is narrower than `hidden`
  bool bias = true;
};

// Layer number s.block of a torch.nn.LSTM, with PyTorch's tensor names and initial values. Each sequence
// starts from zero states.
Value lstm(const Scope& s, Value x, const LstmStyle& style);

Value activation(const Scope& s, Value x, const ActivationOp& op);
Value add(const Scope& s, Value a, Value b);
Value scale(const Scope& s, Value x, float factor);
// x * sigmoid(gate). The gate's width divides that of x.
Value sigmoid_gate(const Scope& s, Value x, Value gate);
// Lays columns of one or two values side by side.
Value gather_columns(const Scope& s, const std::vector<Columns>& parts);
Value dropout(const Scope& s, Value x, float rate);

// Ends a model: x * table^T, for the scored rows only.
void logits(const Scope& s, Value x, int32_t table);

}  // namespace lathe
