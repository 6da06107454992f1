#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "graph/parameter.h"
#include "ops/nn/dropout.h"
#include "ops/op.h"
#include "ops/weights.h"

namespace lathe {

// Names a matrix in a graph. A default one stands for an operand that is absent.
struct Value {
  int32_t id = -1;

  explicit operator bool() const { return id >= 0; }
  bool operator==(const Value&) const = default;
};

// Widths are known when compiling. Row counts are these symbols, known at each run.
enum class Rows : uint8_t {
  fixed,
  tokens,
  routed,           // fixed_rows for each token: one for each of its experts
  sequence_bounds,  // sequences + 1
  scored,           // the tokens that need logits
  page_entries,
  sequences,
  own_tokens,  // this tensor rank's share of the tokens
};

struct RowCounts {
  int64_t tokens = 0;
  int64_t sequences = 0;
  int64_t scored = 0;
  int64_t page_entries = 0;
  int64_t own_tokens = 0;  // compile() and the executor set it
};

// One of the ranks that split each layer among them.
struct TensorRank {
  int64_t size = 1, rank = 0;

  // Its share of a batch's rows. The last ranks' may be short or empty.
  Stripe share_of(int64_t rows) const {
    const int64_t each = ceil_div(rows, size), first = std::min(rank * each, rows);
    return {first, std::min(each, rows - first)};
  }
};

// One of the ranks that each run some of the layers.
struct PipelineRank {
  int32_t stages = 1, stage = 0;

  bool is_first() const { return stage == 0; }
  bool is_last() const { return stage == stages - 1; }
};

// What a batch supplies; the fields of Batch describe them.
enum class Input : uint8_t {
  ids,
  positions,
  row_keys,
  offsets,
  scored_rows,
  targets,
  loss_scale,
  page_offsets,
  pages,
  window_offsets,
  state_slots,
  prompts,
  weights,  // loss_scale is the product of these two
  unweighted_scale,
  balance_scale,
  own_ids,      // each id's row in a tensor rank's part of the embedding, or any row if it has none
  own_id_mask,  // f32: 1 if it has one, and otherwise 0
};
constexpr size_t kInputCount = 17;

enum class Storage : uint8_t {
  temporary,  // in the arena, for as long as it is needed
  input,
  parameter,
  gradient,  // of a parameter; it accumulates over runs
  cache,
  loss_sum,  // accumulates over runs
};

// What a layer of the cache keeps of a sequence.
enum class CacheKind : uint8_t {
  full,    // pages of all its positions
  window,  // pages of its last Graph::cache_window positions
  state,   // one row
};

// The index of a loss_sum.
enum class Loss : uint8_t { tokens, balance };

struct ValueInfo {
  Storage storage = Storage::temporary;
  Rows rows = Rows::tokens;
  int64_t cols = 0;
  int64_t fixed_rows = 0;
  int32_t index = 0;        // which input, parameter or layer of the cache
  bool always_f32 = false;  // or i32; else the precision pass chooses a temporary's type
  Form form;
  int64_t bytes = 0;  // of a temporary whose shape and type do not tell its size
  CacheKind cache_kind = CacheKind::full;

  int64_t row_count(const RowCounts& counts) const;
};

struct Node {
  Op op;
  std::vector<Value> operands;
  std::string name;
  int32_t block = -1;  // the repeated block it belongs to
  bool backward = false;
  bool recomputed = false;  // a forward node that runs again in the backward pass
  int32_t stage = 0;        // of a pipeline; see assign_stages()

  template <class Kind>
  bool is() const {
    return op.is<Kind>();
  }

  // The operands by name. Throws if the node is of another kind.
  template <class Kind>
  OperandsOf<Kind, Value> get() const {
    op.as<Kind>();
    return by_name<Kind>(std::span<const Value>(operands));
  }

  // A node with this one's name and place, and another op.
  template <class Kind>
  Node with(const Kind& other, const OperandsOf<Kind, Value>& values) const {
    const auto list = as_list<Kind, Value>(values);
    return {other, {list.begin(), list.end()}, name, block, backward, recomputed, stage};
  }

  // Calls f(value, access) for each operand that is present.
  template <class Function>
  void each_operand(Function f) const {
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i]) f(operands[i], op.operands()[i].access);
    }
  }

  // Calls f(value, role) likewise.
  template <class Function>
  void each_role(Function f) const {
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i]) f(operands[i], op.operands()[i].role);
    }
  }
};

// Nodes in running order. Each temporary is written once.
struct Graph {
  std::vector<Parameter> parameters;
  std::vector<ValueInfo> values;
  std::vector<Node> nodes;
  Value output;              // a model's logits; in a program that trains or scores, the losses
  int64_t cache_window = 0;  // the longest window of the cache's layers of that kind
  float logit_cap = 0;       // if set, specialising turns the model's logits z into cap * tanh(z / cap)
  std::string quantization;  // the value of --quantize, if that changed any parameter
  // See split_tensors().
  TensorRank tensor;
  Stripe own_vocabulary;
  PipelineRank pipeline;  // compile() keeps the nodes of this stage, and only the last has an output

  const ValueInfo& operator[](Value value) const { return values[value.id]; }
  ValueInfo& operator[](Value value) { return values[value.id]; }

  Value add(const ValueInfo& info);
  Value temporary(int64_t cols, Rows rows = Rows::tokens);
  Value temporary_f32(int64_t cols, Rows rows = Rows::tokens);
  Value routed_temporary(int64_t cols, int64_t top);
  // A new temporary of the same shape.
  Value like(Value value);
  Value input(Input which);
  // The index of the node that writes a temporary.
  size_t producer_of(Value value) const;

  int32_t add(Parameter parameter);
  // Each use of a parameter is a value of its own, because each may want another form.
  Value use(int32_t parameter);
  bool is_trained(Value value) const;
  // Absent unless `value` is a trained parameter.
  Value gradient_of(Value value);

  bool is_recurrent() const;

  // A mask that no other op of this graph has.
  Dropout new_dropout(float rate) { return {rate, ++dropouts_}; }

 private:
  std::array<Value, kInputCount> inputs_;
  uint32_t dropouts_ = 0;
};

}  // namespace lathe
