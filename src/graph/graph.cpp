#include "graph/graph.h"

#include <algorithm>

#include "core/error.h"

namespace lathe {
namespace {

Rows rows_of(Input input) {
  switch (input) {
    case Input::offsets:
    case Input::page_offsets: return Rows::sequence_bounds;
    case Input::scored_rows:
    case Input::targets:
    case Input::loss_scale:
    case Input::weights:
    case Input::unweighted_scale:
    case Input::balance_scale: return Rows::scored;
    case Input::prompts:
    case Input::window_offsets:
    case Input::state_slots: return Rows::sequences;
    case Input::pages: return Rows::page_entries;
    default: return Rows::tokens;
  }
}

DType dtype_of(Input input) {
  switch (input) {
    case Input::loss_scale:
    case Input::weights:
    case Input::unweighted_scale:
    case Input::own_id_mask:
    case Input::balance_scale: return DType::f32;
    default: return DType::i32;
  }
}

}  // namespace

int64_t ValueInfo::row_count(const RowCounts& counts) const {
  switch (rows) {
    case Rows::tokens: return counts.tokens;
    case Rows::routed: return counts.tokens * fixed_rows;
    case Rows::sequence_bounds: return counts.sequences + 1;
    case Rows::sequences: return counts.sequences;
    case Rows::scored: return counts.scored;
    case Rows::page_entries: return counts.page_entries;
    case Rows::own_tokens: return counts.own_tokens;
    case Rows::fixed: break;
  }
  return fixed_rows;
}

Value Graph::add(const ValueInfo& info) {
  values.push_back(info);
  return {static_cast<int32_t>(values.size() - 1)};
}

Value Graph::temporary(int64_t cols, Rows rows) { return add(ValueInfo{.rows = rows, .cols = cols}); }
Value Graph::temporary_f32(int64_t cols, Rows rows) {
  return add(ValueInfo{.rows = rows, .cols = cols, .always_f32 = true});
}
Value Graph::routed_temporary(int64_t cols, int64_t top) {
  return add(ValueInfo{.rows = Rows::routed, .cols = cols, .fixed_rows = top});
}
Value Graph::like(Value value) { return add(ValueInfo((*this)[value])); }

Value Graph::input(Input which) {
  Value& value = inputs_[static_cast<size_t>(which)];
  if (!value) {
    value = add(ValueInfo{.storage = Storage::input,
                          .rows = rows_of(which),
                          .cols = 1,
                          .fixed_rows = 1,
                          .index = static_cast<int32_t>(which),
                          .form = {dtype_of(which)}});
  }
  return value;
}

size_t Graph::producer_of(Value value) const {
  for (size_t i = nodes.size(); i-- > 0;) {
    bool writes = false;
    nodes[i].each_operand(
        [&](Value operand, Access access) { writes |= operand == value && access == Access::write; });
    if (writes) return i;
  }
  fail("graph: no node writes value {}", value.id);
}

bool Graph::is_recurrent() const {
  return std::any_of(parameters.begin(), parameters.end(),
                     [](const Parameter& parameter) { return parameter.role == Parameter::Role::recurrent; });
}

int32_t Graph::add(Parameter parameter) {
  parameters.push_back(std::move(parameter));
  return static_cast<int32_t>(parameters.size() - 1);
}

Value Graph::use(int32_t parameter) {
  return add(ValueInfo{Storage::parameter, Rows::fixed, parameters[parameter].cols,
                       parameters[parameter].rows, parameter});
}

bool Graph::is_trained(Value value) const {
  return value && (*this)[value].storage == Storage::parameter && parameters[(*this)[value].index].trained;
}

Value Graph::gradient_of(Value value) {
  if (!is_trained(value)) return {};
  const Value gradient = use((*this)[value].index);
  (*this)[gradient].storage = Storage::gradient;
  return gradient;
}

}  // namespace lathe
