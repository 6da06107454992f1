#include "graph/parameter_formats.h"
#include "graph/passes/fp8.h"
#include "graph/passes/passes.h"
#include "ops/experts/expert_linear.h"
#include "ops/nn/attention.h"
#include "ops/nn/embedding.h"
#include "quant/blocks.h"
#include "quant/fp8.h"

namespace lathe {
namespace {

// A frozen embedding reads the copy of the head that it is tied to, if that holds the same values.
void share_tied_copies(Graph& graph, const Sharding& sharding) {
  for (const Node& node : graph.nodes) {
    if (!node.is<EmbeddingOp>()) continue;
    ValueInfo& table = graph[node.get<EmbeddingOp>().table];
    if (table.storage != Storage::parameter) continue;
    const Parameter& parameter = graph.parameters[table.index];
    if (parameter.trained || sharding.splits(parameter)) continue;
    for (const ValueInfo& other : graph.values) {
      if (other.storage == Storage::parameter && other.index == table.index &&
          other.form == Form{table.form.dtype, Layout::packed})
        table.form = other.form;
    }
  }
}

// The form in which an operand of this role reads a parameter, or nothing if it reads it as it is stored.
std::optional<Form> form_for(OperandRole role, const Parameter& parameter, const CompileOptions& options,
                             const Backend& backend) {
  const auto for_matmul = [&](WeightUse use) {
    Form form = backend.weight_form(use, parameter.held_type(), outside_fp8(options.compute_dtype));
    form.formats = row_formats_of(parameter);
    // Blocks take no more memory packed, and have their tuned kernels only then.
    if (!options.pack_weights && !form.formats) form.layout = Layout::plain;
    if (parameter.role == Parameter::Role::experts &&
        parameter.rows / parameter.pieces.front().experts % kPackedExpertRows != 0)
      form.layout = Layout::plain;
    return form;
  };
  const DType activation = backend.activation_type(options.compute_dtype);
  switch (role) {
    case OperandRole::weight: return for_matmul(WeightUse::matmul);
    case OperandRole::backward_weight: return for_matmul(WeightUse::backward_matmul);
    case OperandRole::low_rank_weight: return for_matmul(WeightUse::low_rank);
    case OperandRole::recurrent_weight: return backend.weight_form(WeightUse::matmul, activation, activation);
    case OperandRole::backward_recurrent_weight:
      return backend.weight_form(WeightUse::backward_matmul, activation, activation);
    case OperandRole::table:
      // A quantized table is read in the head's form, so that a tied head needs no second copy.
      if (has_blocks(parameter.held_type())) return for_matmul(WeightUse::matmul);
      return {};
    default: return {};
  }
}

}  // namespace

void choose_precision(Graph& graph, const CompileOptions& options, const Backend& backend) {
  const DType activation = backend.activation_type(options.compute_dtype),
              compute_dtype = outside_fp8(options.compute_dtype);
  for (ValueInfo& value : graph.values) {
    const bool is_chosen = value.always_f32 || value.form.dtype == DType::bf16;  // by narrow_matmul_inputs()
    if ((value.storage == Storage::cache || value.storage == Storage::temporary) && !is_chosen)
      value.form = {activation};
    // Norm weights and biases are read in f32, and embeddings as they are stored.
    if (value.storage == Storage::parameter && graph.parameters[value.index].is_base_matrix())
      value.form = {graph.parameters[value.index].held_type()};
  }
  for (Node& node : graph.nodes) {
    node.op.set_compute_dtype(compute_dtype);
    node.each_role([&](Value value, OperandRole role) {
      ValueInfo& info = graph[value];
      if (info.storage != Storage::parameter) return;
      info.form = form_for(role, graph.parameters[info.index], options, backend).value_or(info.form);
    });
    if (const auto* cached = node.op.get_if<CachedAttentionOp>())
      graph[node.get<CachedAttentionOp>().cache].form = {
          cached->is_int8 ? DType::i32 : backend.cache_type(cached->attention.heads, compute_dtype)};
  }
  share_tied_copies(graph, options.sharding);
  if (is_fp8(options.compute_dtype)) multiply_in_fp8(graph, options);
}

}  // namespace lathe
