#include "adapters/prompt_adapters.h"

#include <algorithm>

#include "adapters/peft_config.h"
#include "core/error.h"
#include "graph/passes/adapt.h"
#include "graph/passes/llama_adapter.h"
#include "ops/nn/attention.h"
#include "ops/nn/linear.h"

namespace lathe {
namespace {

// PEFT adds the prompt's share after the output projection, so a bias there counts twice.
bool has_output_bias(const Graph& graph) {
  return std::any_of(graph.nodes.begin(), graph.nodes.end(), [&](const Node& node) {
    if (!node.is<LinearOp>() || !node.get<LinearOp>().bias) return false;
    return graph.nodes[graph.producer_of(node.get<LinearOp>().x)].is<AttentionOp>();
  });
}

void add_adaption_prompt(Graph& graph, AdapterFiles& adapter) {
  const Config config = adapter.config();
  refuse_other_keys(adapter, {"adapter_len", "adapter_layers", "target_modules"});
  if (has_output_bias(graph))
    config.refuse("peft_type",
                  "on a model whose attention has an output bias, PEFT computes something other than "
                  "LLaMA-Adapter. Run it with PEFT.");
  const int64_t layers = attention_layers(graph), adapted = config.count("adapter_layers");
  if (adapted > layers)
    config.refuse("adapter_layers", fmt::format("the model has only {} layers of attention.", layers));
  const size_t first = graph.parameters.size();
  add_llama_adapter(
      graph, {.length = config.count("adapter_len"), .first_layer = layers - adapted, .trained = false});
  for (Parameter& parameter : std::span(graph.parameters).subspan(first)) {
    const std::string stem = kPeftPrefix + module_of(parameter.pieces[0]) + ".adaption_";
    if (parameter.role == Parameter::Role::vector) {
      // Every head reads the layer's one gate.
      parameter.pieces.clear();
      for (int64_t head = 0; head < parameter.cols; ++head)
        parameter.pieces.push_back({stem + "gate", 0, 1, head, 1});
      continue;
    }
    const auto found = adapter.weights.tensors.find(parameter.pieces[0].name = stem + "prompt");
    if (found != adapter.weights.tensors.end() &&
        found->second.shape == std::vector<int64_t>{1, parameter.rows, parameter.cols})
      found->second.shape = {parameter.rows, parameter.cols};
  }
}

void add_own_adapter(Graph& graph, const AdapterFiles& adapter, bool rescales, bool trained) {
  const Config config = adapter.config();
  if (config.count("format_version") != kLlamaAdapterVersion)
    config.refuse("format_version",
                  fmt::format("this Lathe reads version {}. Use a newer one.", kLlamaAdapterVersion));
  refuse_other_keys(adapter, {"format_version", "prompt_length", "first_layer"});
  const PromptPlan plan{config.count("prompt_length"), config.index("first_layer", PromptPlan{}.first_layer),
                        rescales, trained};
  add_llama_adapter(graph, plan);
}

}  // namespace

AdapterKind add_described_prompts(Graph& graph, AdapterFiles& adapter, bool trained) {
  const std::string type = adapter.config().text("peft_type");
  if (type == "ADAPTION_PROMPT") {
    if (trained)
      adapter.config().refuse("peft_type",
                              "Lathe runs such an adapter, but cannot train it further. Use PEFT.");
    add_adaption_prompt(graph, adapter);
    return AdapterKind::llama_adapter;
  }
  if (type != kLlamaAdapterType && type != kLlamaAdapterV2Type)
    adapter.config().refuse("peft_type",
                            "Lathe loads PEFT's LORA and ADAPTION_PROMPT adapters, and its own.");
  add_own_adapter(graph, adapter, type == kLlamaAdapterV2Type, trained);
  return type == kLlamaAdapterV2Type ? AdapterKind::llama_adapter_v2 : AdapterKind::llama_adapter;
}

}  // namespace lathe
