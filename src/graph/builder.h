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

struct NormStyle {
  NormKind kind = NormKind::rms;
  float epsilon = 1e-6f;
};

// A parameter [rows, width] that embedding() and logits() may share.
int32_t table(const Scope& s, int64_t rows, int64_t width, float init_std);
Value embedding(const Scope& s, int32_t table, Input indices);

Value linear(const Scope& s, Value x, int64_t width, const LinearStyle& style);
// One matrix, whose slices are separate tensors in checkpoints. Their outputs lie side by side.
Value linear_group(const Scope& s, Value x, const std::vector<Slice>& slices, const LinearStyle& style);

// A layer norm has a bias; an RMS norm has none.
Value norm(const Scope& s, Value x, const NormStyle& style);
Value head_norm(const Scope& query, const Scope& key, Value qkv, const Heads& heads, float epsilon);

Value rope_table(const Scope& s, const RopeTableOp& op);
Value rope(const Scope& s, Value qkv, Value table, const Heads& heads);
Value attention(const Scope& s, Value qkv, AttentionOp op, float dropout);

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
Value dropout(const Scope& s, Value x, float rate);

// Ends a model: x * table^T, for the scored rows only.
void logits(const Scope& s, Value x, int32_t table);

}  // namespace lathe
