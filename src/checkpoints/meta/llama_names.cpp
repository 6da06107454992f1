#include "checkpoints/meta/llama_names.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "formats/tensor_views.h"

namespace lathe {
namespace {

struct LlamaModule {
  std::string_view name, meta, lit_llama;

  std::string_view in(LlamaLayout layout) const { return layout == LlamaLayout::meta ? meta : lit_llama; }
};

constexpr LlamaModule kBlocks{"model.layers.", "layers.", "transformer.h."};

constexpr LlamaModule kOutsideBlocks[] = {{"model.embed_tokens", "tok_embeddings", "transformer.wte"},
                                          {"model.norm", "norm", "transformer.ln_f"},
                                          {"lm_head", "output", "lm_head"}};

constexpr LlamaModule kInBlocks[] = {{".input_layernorm", ".attention_norm", ".rms_1"},
                                     {".self_attn", ".attention", ".attn"},
                                     {".self_attn.q_proj", ".attention.wq", ".attn.c_attn"},
                                     {".self_attn.k_proj", ".attention.wk", ".attn.c_attn"},
                                     {".self_attn.v_proj", ".attention.wv", ".attn.c_attn"},
                                     {".self_attn.o_proj", ".attention.wo", ".attn.c_proj"},
                                     {".post_attention_layernorm", ".ffn_norm", ".rms_2"},
                                     {".mlp.gate_proj", ".feed_forward.w1", ".mlp.c_fc1"},
                                     {".mlp.up_proj", ".feed_forward.w3", ".mlp.c_fc2"},
                                     {".mlp.down_proj", ".feed_forward.w2", ".mlp.c_proj"}};

}  // namespace

SplitName::SplitName(const std::string& name)
    : module(name.substr(0, name.rfind('.'))), ending(name.substr(module.size())) {}

std::vector<std::string> converted_modules(const std::string& module, LlamaLayout layout) {
  for (const LlamaModule& known : kOutsideBlocks) {
    if (module == known.in(layout)) return {std::string(known.name)};
  }
  std::vector<std::string> modules;
  if (!module.starts_with(kBlocks.in(layout))) return modules;
  const std::string rest = module.substr(kBlocks.in(layout).size()), layer = rest.substr(0, rest.find('.'));
  for (const LlamaModule& known : kInBlocks) {
    if (rest.substr(layer.size()) == known.in(layout))
      modules.push_back(fmt::format("{}{}{}", kBlocks.name, layer, known.name));
  }
  return modules;
}

void add_converted(NamedTensors& to, const std::vector<std::string>& modules, const std::string& ending,
                   const StoredTensor& tensor, int64_t head_width) {
  const int64_t rows = tensor.row_count() / std::ssize(modules);
  for (int64_t index = 0; index < std::ssize(modules); ++index) {
    const std::string& module = modules[index];
    const bool is_rotated = head_width > 0 && (module.ends_with(".q_proj") || module.ends_with(".k_proj"));
    if (tensor.shape.empty() || rows * std::ssize(modules) != tensor.row_count() ||
        (is_rotated && rows % head_width != 0)) {
      fail_input(
          "{}: the tensor that holds {}{} has shape {}, which does not divide into the model's heads. Check "
          "that the files belong together.",
          tensor.path.string(), module, ending, tensor.shape);
    }
    const StoredTensor part = row_range(tensor, index * rows, rows);
    if (!to.emplace(module + ending, is_rotated ? even_rows_first(part, head_width) : part).second)
      fail_input("{}: holds {}{} twice. Save one model in a file.", tensor.path.string(), module, ending);
  }
}

NamedTensors state_dict_with(std::string_view marker, const NamedTensors& tensors) {
  std::set<std::string> prefixes, usual;
  for (const auto& entry : tensors) {
    const std::string& name = entry.first;
    const size_t at = name.find(marker);
    if (at == name.npos || (at > 0 && name[at - 1] != '.')) continue;
    prefixes.insert(name.substr(0, at));
    // An optimizer's state or an average of the weights may go by the same names.
    if (name.starts_with("model.") || name.starts_with("state_dict.")) usual.insert(name.substr(0, at));
  }
  if (usual.size() == 1) prefixes = usual;
  NamedTensors found;
  if (prefixes.empty()) return found;
  const std::string& prefix = *prefixes.begin();
  if (prefixes.size() > 1) {
    fail_input("{}: holds weights under both \"{}\" and \"{}\". Save one model in a file.",
               tensors.begin()->second.path.string(), prefix, *prefixes.rbegin());
  }
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) found.emplace(name.substr(prefix.size()), tensor);
  }
  return found;
}

}  // namespace lathe
