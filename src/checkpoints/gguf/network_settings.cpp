// The settings that every family writes.
#include <fmt/ranges.h>

#include <algorithm>

#include "checkpoints/gguf/families/families.h"
#include "checkpoints/program/serialized_graph.h"
#include "core/json.h"
#include "core/progress.h"
#include "models/model.h"
#include "models/registry.h"
#include "models/wrappers.h"

namespace lathe {
namespace {

[[noreturn]] void refuse_model_type(const Config& config, std::string_view behaviour) {
  config.refuse("model_type", fmt::format("llama.cpp {}. Use --format hf.", behaviour));
}

const GgufFamily& gguf_family_of(const Config& config) {
  std::vector<std::string_view> names;
  for (const GgufFamily& family : kGgufFamilies) {
    if (family.model_type == config.text("model_type")) return family;
    names.push_back(family.model_type);
  }
  refuse_model_type(config, fmt::format("has only {} in common with Lathe", fmt::join(names, ", ")));
}

// A program file holds a graph and no description, so the description comes from its config.
DecoderSpec description_of(const Model& model, const Config& config) {
  if (model.architecture.family) return *model.architecture.description;
  const Architecture rebuilt = read_architecture(config);
  if (serialize_graph(rebuilt) != serialize_graph(model.architecture))
    refuse_model_type(config, "expects other layers in such a model");
  return *rebuilt.description;
}

// Where llama.cpp has no sliding window, none is needed in a context that fits in it.
int64_t exact_context_length(const GgufNetwork& network, int64_t stated) {
  int64_t length = stated;
  for (const LayerSpec& layer : network.spec.layers) {
    if (layer.attention.window > 0 && !network.has_windows) length = std::min(length, layer.attention.window);
  }
  if (length < stated) {
    warn(
        fmt::format("llama.cpp ignores sliding_window, so the file gives the context length as {0}. Past {0} "
                    "tokens its results would differ.",
                    length));
  }
  return length;
}

void add_sizes(const GgufNetwork& network, int64_t context_length) {
  const DecoderSpec& spec = network.spec;
  const auto add_by_layer = [&](const char* name, const std::vector<int32_t>& values) {
    const bool same = std::ranges::count(values, values.front()) == std::ssize(values);
    same ? network.add_count(name, values.front()) : network.file.add_list(network.key(name), values);
  };
  std::vector<int32_t> mlp_widths;
  mlp_widths.reserve(spec.layers.size());
  for (const LayerSpec& layer : spec.layers) mlp_widths.push_back(static_cast<int32_t>(layer.mlp.width));
  network.add_count("vocab_size", spec.vocabulary);
  network.add_count("context_length", exact_context_length(network, context_length));
  network.add_count("embedding_length", spec.width);
  add_by_layer("feed_forward_length", mlp_widths);
  network.add_count("block_count", std::ssize(spec.layers));
  network.add_count("attention.head_count", network.heads().query);
  add_by_layer("attention.head_count_kv", network.key_value_heads);
  network.add_count("attention.key_length", network.heads().width);
  network.add_count("attention.value_length", network.heads().width);
  network.add_real(spec.final_norm.kind == NormKind::layer ? "attention.layer_norm_epsilon"
                                                           : "attention.layer_norm_rms_epsilon",
                   spec.final_norm.epsilon);
}

}  // namespace

GgufNetwork describe_network(GgufFile& file, const Model& model) {
  const Config config(*model.config, model.name), text = text_config(config);
  const GgufFamily& family = gguf_family_of(text);
  GgufNetwork network(file, text, description_of(model, config), family.architecture);
  file.add_text("general.architecture", std::string(family.architecture));
  family.describe(network);
  add_sizes(network, model.architecture.context_length);
  return network;
}

}  // namespace lathe
