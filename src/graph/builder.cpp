#include "graph/builder.h"

#include <cmath>

#include "core/error.h"
#include "ops/nn/add.h"
#include "ops/nn/embedding.h"
#include "ops/nn/gather_columns.h"
#include "ops/nn/head_norm.h"
#include "ops/nn/linear.h"
#include "ops/nn/lstm.h"
#include "ops/nn/scale.h"
#include "ops/nn/sigmoid_gate.h"

namespace lathe {
namespace {

void expect_width(const Scope& s, Value value, int64_t width) {
  if (s.graph[value].cols != width)
    fail("{}: expected {} columns, got {}", s.name, width, s.graph[value].cols);
}

float weight_offset(NormWeight weight) { return weight == NormWeight::plain ? 0 : 1; }

// A new norm multiplies by 1.
Value norm_weight(const Scope& s, int64_t width, NormWeight weight) {
  return weight == NormWeight::none ? Value{}
                                    : vector_parameter(s / "weight", width, 1 - weight_offset(weight));
}

// `slices` have their full names.
Value sliced_linear(const Scope& s, Value x, const std::vector<Slice>& slices, const LinearStyle& style) {
  Graph& g = s.graph;
  Parameter weight{.cols = g[x].cols, .initial = {Initial::Kind::normal, style.init_std}};
  Parameter bias{.role = Parameter::Role::vector, .rows = 1};
  for (const Slice& slice : slices) {
    weight.pieces.push_back(
        {slice.name + ".weight", weight.rows, slice.width, 0, weight.cols, style.stored_transposed});
    bias.pieces.push_back({slice.name + ".bias", 0, 1, bias.cols, slice.width});
    bias.cols = weight.rows += slice.width;
  }
  const Value y = g.temporary(weight.rows);
  emit(s, LinearOp{},
       {.x = x,
        .weight = g.use(g.add(std::move(weight))),
        .bias = style.bias ? g.use(g.add(std::move(bias))) : Value{},
        .y = y});
  return y;
}

}  // namespace

Value vector_parameter(const Scope& s, int64_t width, float initial) {
  return s.graph.use(s.graph.add(Parameter{
      Parameter::Role::vector, 1, width, {{s.name, 0, 1, 0, width}}, {Initial::Kind::constant, initial}}));
}

int32_t table(const Scope& s, int64_t rows, int64_t width, float init_std) {
  return s.graph.add(Parameter{Parameter::Role::head,
                               rows,
                               width,
                               {{(s / "weight").name, 0, rows, 0, width}},
                               {Initial::Kind::normal, init_std}});
}

Value embedding(const Scope& s, int32_t table, Input indices) {
  Parameter::Role& role = s.graph.parameters[table].role;
  if (role != Parameter::Role::position_embedding)
    role = indices == Input::ids ? Parameter::Role::token_embedding : Parameter::Role::position_embedding;
  const Value y = s.graph.temporary(s.graph.parameters[table].cols);
  emit(s, EmbeddingOp{}, {s.graph.input(indices), s.graph.use(table), y});
  return y;
}

Value linear(const Scope& s, Value x, int64_t width, const LinearStyle& style) {
  return sliced_linear(s, x, {{s.name, width}}, style);
}

Value linear_group(const Scope& s, Value x, const std::vector<Slice>& slices, const LinearStyle& style) {
  std::vector<Slice> named;
  std::string joined;
  for (const Slice& slice : slices) {
    named.push_back({(s / slice.name).name, slice.width});
    joined += (joined.empty() ? "" : "+") + slice.name;
  }
  return sliced_linear(s / joined, x, named, style);
}

Value norm(const Scope& s, Value x, const NormStyle& style) {
  const NormOp op{style.kind, style.epsilon, weight_offset(style.weight), style.group};
  const int64_t width = op.width_in(s.graph[x].cols);
  expect_width(s, x, round_up(s.graph[x].cols, width));
  const Value y = s.graph.like(x);
  emit(s, op,
       {.x = x,
        .weight = norm_weight(s, width, style.weight),
        .bias = style.kind == NormKind::layer ? vector_parameter(s / "bias", width, 0) : Value{},
        .y = y});
  return y;
}

Value head_norm(const Scope& query, const Scope& key, Value qkv, const Heads& heads,
                const HeadNormStyle& style) {
  expect_width(query, qkv, heads.total_width());
  const Value y = query.graph.like(qkv);
  emit(query, HeadNormOp{heads, style.epsilon, weight_offset(style.weight), style.norms_values},
       {qkv, norm_weight(query, style.across_heads ? heads.query_width() : heads.width, style.weight),
        norm_weight(key, style.across_heads ? heads.key_value_width() : heads.width, style.weight), y});
  return y;
}

Value rope_table(const Scope& s, const RopeTableOp& op) {
  const Value table = s.graph.temporary_f32(2 * std::ssize(op.frequencies));
  emit(s, op, {s.graph.input(Input::positions), table});
  return table;
}

Value rope(const Scope& s, Value qkv, Value table, const Heads& heads) {
  expect_width(s, qkv, heads.total_width());
  if (s.graph[table].cols > heads.width) expect_width(s, table, heads.width);
  const Value y = s.graph.like(qkv);
  emit(s, RopeOp{heads}, {qkv, table, y});
  return y;
}

Value attention(const Scope& s, Value qkv, AttentionOp op, float dropout, Value sinks) {
  Graph& g = s.graph;
  expect_width(s, qkv, op.heads.total_width());
  op.dropout = g.new_dropout(dropout);
  const Value y = g.temporary(op.heads.query_width());
  emit(s, op,
       {qkv, g.input(Input::offsets), op.dropout ? g.input(Input::row_keys) : Value{}, y,
        g.temporary_f32(op.heads.query), sinks});
  return y;
}

Value lstm(const Scope& s, Value x, const LstmStyle& style) {
  Graph& g = s.graph;
  const int64_t gates = 4 * style.hidden, width = style.projection > 0 ? style.projection : style.hidden;
  const auto parameter = [&](const char* name, Parameter::Role role, int64_t rows, int64_t cols) {
    const Initial initial{Initial::Kind::uniform, 1 / std::sqrt(static_cast<float>(style.hidden))};
    const Piece whole{fmt::format("{}.{}_l{}", s.name, name, s.block), 0, rows, 0, cols};
    return g.use(g.add(Parameter{role, rows, cols, {whole}, initial}));
  };
  LstmOp::Operands<Value> t{.x = x, .offsets = g.input(Input::offsets)};
  t.weight_ih = parameter("weight_ih", Parameter::Role::recurrent, gates, g[x].cols);
  t.weight_hh = parameter("weight_hh", Parameter::Role::recurrent, gates, width);
  if (style.bias) {
    t.bias_ih = parameter("bias_ih", Parameter::Role::vector, 1, gates);
    t.bias_hh = parameter("bias_hh", Parameter::Role::vector, 1, gates);
  }
  if (style.projection > 0)
    t.weight_hr = parameter("weight_hr", Parameter::Role::recurrent, width, style.hidden);
  t.y = g.temporary(width);
  emit(s[s.block], LstmOp{}, t);
  return t.y;
}

Value activation(const Scope& s, Value x, const ActivationOp& op) {
  const Value y = s.graph.temporary(s.graph[x].cols / (op.gated ? 2 : 1));
  emit(s, op, {x, y});
  return y;
}

Value add(const Scope& s, Value a, Value b) {
  expect_width(s, b, s.graph[a].cols);
  const Value y = s.graph.like(a);
  emit(s, AddOp{}, {a, b, y});
  return y;
}

Value scale(const Scope& s, Value x, float factor) {
  if (factor == 1) return x;
  const Value y = s.graph.like(x);
  emit(s, ScaleOp{factor}, {.x = x, .y = y});
  return y;
}

Value sigmoid_gate(const Scope& s, Value x, Value gate) {
  expect_width(s, x, round_up(s.graph[x].cols, s.graph[gate].cols));
  const Value y = s.graph.like(x);
  emit(s, SigmoidGateOp{}, {x, gate, y});
  return y;
}

Value gather_columns(const Scope& s, const std::vector<Columns>& parts) {
  GatherColumnsOp op;
  GatherColumnsOp::Operands<Value> t{.a = parts.at(0).value};
  int64_t width = 0;
  for (const Columns& part : parts) {
    if (part.value != t.a && !t.b) t.b = part.value;
    const int64_t step = part.count > 1 ? part.step : part.width;
    if ((part.value != t.a && part.value != t.b) || parts.size() > op.kMaxMoves || step < part.width ||
        part.first + (part.count - 1) * step + part.width > s.graph[part.value].cols)
      fail("{}: expected up to {} ranges of columns, inside one or two values", s.name, op.kMaxMoves);
    op.moves.push_back({part.value == t.b, part.first, width, part.width, part.count, step});
    width += part.count * part.width;
  }
  t.y = s.graph.temporary(width);
  emit(s, op, t);
  return t.y;
}

Value dropout(const Scope& s, Value x, float rate) {
  if (rate == 0) return x;
  const Value y = s.graph.like(x);
  emit(s, DropoutOp{s.graph.new_dropout(rate)}, {x, s.graph.input(Input::row_keys), y});
  return y;
}

void logits(const Scope& s, Value x, int32_t table) {
  Graph& g = s.graph;
  expect_width(s, x, g.parameters[table].cols);
  const Value scored = g.temporary(g[x].cols, Rows::scored);
  emit(s, EmbeddingOp{}, {g.input(Input::scored_rows), x, scored});
  g.output = g.temporary_f32(g.parameters[table].rows, Rows::scored);
  emit(s, LinearOp{}, {.x = scored, .weight = g.use(table), .y = g.output});
}

}  // namespace lathe
