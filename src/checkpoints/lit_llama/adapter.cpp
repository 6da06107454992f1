#include "checkpoints/lit_llama/adapter.h"

#include <algorithm>

#include "checkpoints/meta/llama_checkpoint.h"
#include "checkpoints/meta/llama_names.h"
#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "formats/tensor_views.h"
#include "formats/torch/torch_file.h"
#include "models/styling.h"
#include "ops/nn/attention.h"

namespace lathe {
namespace {

constexpr int kLitLlamaAlpha = 16;
constexpr std::string_view kBlockPrefix = "transformer.h.";

Heads heads_of(const Graph& base, const Path& file) {
  for (const Node& node : base.nodes) {
    if (const auto* attention = node.op.get_if<AttentionOp>(); attention && attention->heads.width % 2 == 0)
      return attention->heads;
  }
  fail_input("{}: is an adapter for a LLaMA, and the model is not one. Name its base with --model.",
             file.string());
}

// The first name with that ending.
std::optional<std::string> name_ending(const NamedTensors& tensors, std::string_view ending) {
  for (const auto& entry : tensors) {
    if (entry.first.ends_with(ending)) return entry.first;
  }
  return {};
}

// The file has one gate for each head, as [1, heads, 1, 1], or in early versions one for all.
StoredTensor gate_for_each_head(const StoredTensor& gate, int64_t heads) {
  StoredTensor each = gate;
  if (!gate.dtype || (gate.size() != 1 && gate.size() != heads)) return each;  // to be reported as misshapen
  each.shape = {heads};
  const DType type = *gate.dtype;
  const auto make_rows = [=](int64_t first, int64_t count, char* to) {
    for (int64_t i = 0; i < count; ++i) gate.read((first + i) % gate.size(), 1, to + i * size_of(type), type);
  };
  return made_by(each, {size_of(type), make_rows, [] {}});
}

// False for a tensor that no adapter has.
bool add_tensor(NamedTensors& to, const std::string& name, const StoredTensor& tensor, const Heads& heads) {
  const SplitName split(name);
  const bool is_prompt = name.ends_with(".attn.adapter_wte.weight");
  const std::vector<std::string> modules =
      converted_modules(is_prompt ? SplitName(split.module).module : split.module, LlamaLayout::lit_llama);
  if (modules.empty()) return false;
  if (is_prompt) {
    add_converted(to, modules, ".adapter_prompt", tensor, 0);
  } else if (split.ending == ".gating_factor") {
    add_converted(to, modules, ".adapter_gate", gate_for_each_head(tensor, heads.query), 0);
  } else if (is_one_of(split.ending, {".adapter_scale", ".adapter_bias", ".scale"})) {
    add_converted(to, modules, split.ending == ".scale" ? ".weight" : split.ending, tensor, heads.width);
  } else if (is_one_of(split.ending, {".lora_A", ".lora_B"}) && modules.size() == 3) {
    // Both factors hold Q's rows and then V's. Only B's rows are outputs.
    add_converted(to, {"base_model.model." + modules[0], "base_model.model." + modules[2]},
                  split.ending + ".weight", tensor, split.ending == ".lora_B" ? heads.width : 0);
  } else {
    return false;
  }
  return true;
}

Json lora_config(const StoredTensor& a, const Path& file) {
  note(fmt::format("{} does not record LoRA's alpha, so it is taken to be lit-llama's {}.",
                   file.filename().string(), kLitLlamaAlpha));
  return {{"peft_type", "LORA"},
          {"r", a.row_count() / 2},
          {"lora_alpha", kLitLlamaAlpha},
          {"target_modules", Json::array({"q_proj", "v_proj"})}};
}

Json prompt_config(const NamedTensors& tensors, const StoredTensor& prompt) {
  int64_t first_layer = INT32_MAX;
  for (const auto& entry : tensors) {
    std::string_view name = entry.first;
    if (!name.starts_with(kBlockPrefix) || !name.ends_with(".adapter_wte.weight")) continue;
    name.remove_prefix(kBlockPrefix.size());
    first_layer = std::min(first_layer, parse_number<int64_t>(name.substr(0, name.find('.'))).value_or(0));
  }
  return {{"peft_type", name_ending(tensors, ".adapter_scale") ? "LATHE_ADAPTER_V2" : "LATHE_ADAPTER"},
          {"format_version", 1},
          {"prompt_length", prompt.row_count()},
          {"first_layer", first_layer}};
}

}  // namespace

bool is_lit_llama_adapter(const std::string& name) { return is_torch_checkpoint(name); }

AdapterFiles read_lit_llama_adapter(const Path& file) {
  AdapterFiles adapter{.origin = file, .config_file = file.string()};
  const NamedTensors& tensors = adapter.weights.tensors =
      state_dict_with(kBlockPrefix, read_torch_file(file).tensors);
  const auto lora = name_ending(tensors, ".lora_A"), prompt = name_ending(tensors, ".adapter_wte.weight");
  if ((!lora && !prompt) || tensors.contains(kLitLlamaEmbedding)) {
    fail_input(
        "{}: is not a LoRA or Adapter file of lit-llama. A whole model goes with --model, and an adapter of "
        "PEFT is named by its folder.",
        file.string());
  }
  adapter.json =
      std::make_shared<const Json>(lora ? lora_config(required_matrix(tensors, *lora, file), file)
                                        : prompt_config(tensors, required_matrix(tensors, *prompt, file)));
  return adapter;
}

void fit_lit_llama_adapter(AdapterFiles& adapter, Model& base, bool keeps_style) {
  if (!is_lit_llama_adapter(adapter.origin.string())) return;
  const Heads heads = heads_of(base.graph(), adapter.origin);
  NamedTensors converted;
  for (const auto& [name, tensor] : adapter.weights.tensors) {
    if (!add_tensor(converted, name, tensor, heads))
      converted.emplace(name, tensor);  // to be reported as unused
  }
  adapter.weights.tensors = std::move(converted);
  if (!keeps_style && base.text.tokenizer) apply_prompt_style(base, "alpaca");
}

}  // namespace lathe
