#include "graph/passes/fp8.h"
#include "graph/passes/passes.h"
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

}  // namespace

void choose_precision(Graph& graph, const CompileOptions& options, const Backend& backend) {
  const DType activation = backend.activation_type(options.compute_dtype),
              compute_dtype = outside_fp8(options.compute_dtype);
  for (ValueInfo& value : graph.values) {
    if ((value.storage == Storage::cache || value.storage == Storage::temporary) && !value.always_f32)
      value.form = {activation};
    // Gains and biases are read in f32, and embeddings as they are stored.
    if (value.storage == Storage::parameter &&
        graph.parameters[value.index].role == Parameter::Role::matrix) {
      value.form = {graph.parameters[value.index].held_type()};
    }
  }

  const auto choose = [&](Value weight, WeightUse use) {
    if (!weight) return;
    Form& form = graph[weight].form;
    form = backend.weight_form(use, graph.parameters[graph[weight].index].held_type(), compute_dtype);
    if (!options.pack_weights) form.layout = Layout::plain;
  };
  const auto choose_for_linear = [&](LinearOp& op, const auto& t, WeightUse use) {
    op.compute_dtype = compute_dtype;
    choose(t.weight, use);
    choose(t.lora_a, WeightUse::low_rank);
    choose(t.lora_b, WeightUse::low_rank);
  };
  const auto choose_for_lstm = [&](LstmOp& op, const auto& t, WeightUse use) {
    op.compute_dtype = compute_dtype;
    choose(t.weight_ih, use);
    for (const Value weight : {t.weight_hh, t.weight_hr}) {
      if (weight) graph[weight].form = backend.weight_form(use, activation, activation);
    }
  };
  for (Node& node : graph.nodes) {
    if (auto* linear = std::get_if<LinearOp>(&node.op)) {
      choose_for_linear(*linear, node.get<LinearOp>(), WeightUse::matmul);
    } else if (auto* backward = std::get_if<LinearBackwardOp>(&node.op)) {
      choose_for_linear(backward->forward, node.get<LinearBackwardOp>(), WeightUse::backward_matmul);
    } else if (auto* lstm = std::get_if<LstmOp>(&node.op)) {
      choose_for_lstm(*lstm, node.get<LstmOp>(), WeightUse::matmul);
    } else if (auto* lstm_backward = std::get_if<LstmBackwardOp>(&node.op)) {
      choose_for_lstm(lstm_backward->forward, node.get<LstmBackwardOp>(), WeightUse::backward_matmul);
    } else if (node.is<EmbeddingOp>() && is_quantized(graph[node.get<EmbeddingOp>().table].form.dtype)) {
      choose(node.get<EmbeddingOp>().table, WeightUse::matmul);  // so a tied head needs no second copy
    } else if (auto* cached = std::get_if<CachedAttentionOp>(&node.op)) {
      graph[node.get<CachedAttentionOp>().cache].form = {
          backend.cache_type(cached->attention.heads, compute_dtype)};
    } else if (auto* loss = std::get_if<LinearCrossEntropyOp>(&node.op)) {
      loss->compute_dtype = compute_dtype;
      choose(node.get<LinearCrossEntropyOp>().weight, WeightUse::matmul);
      choose(node.get<LinearCrossEntropyOp>().backward_weight, WeightUse::backward_matmul);
    }
  }
  share_tied_copies(graph, options.sharding);
  if (is_fp8(options.compute_dtype)) multiply_in_fp8(graph, options);
}

}  // namespace lathe
