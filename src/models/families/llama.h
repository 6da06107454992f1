#pragma once

#include "models/layers/attention.h"
#include "models/layers/decoder.h"
#include "models/layers/mlp.h"
#include "models/registry.h"

// What the families that descend from LLaMA take from it.
namespace lathe {

// Holds what matters only in training and has no key in a LLaMA's config. Other tools ignore it.
constexpr const char* kTrainingKey = "lathe_training_v1";

// The defaults of a family's config class in transformers, where they depend on the family.
struct HeadDefaults {
  int64_t key_value = 0;  // 0 for as many as query heads
  int64_t width = 0;      // 0 for heads that fill the hidden size
};

// Reads the keys that most families spell as LLaMA does: sizes, heads, dropouts and initial weights. Norms,
// activations and positions are left to the caller.
DecoderSpec read_llama_sizes(const Config& config, const HeadDefaults& defaults);
// RMS norms, and a gated activation.
void read_llama_norms(const Config& config, DecoderSpec& spec);
// Reads the sizes, the norms and RoPE. There are no biases and no sliding windows.
DecoderSpec read_llama_spec(const Config& config, const HeadDefaults& defaults);
// "layer_types", with one of `known` for each layer. Empty without that key.
std::vector<std::string> read_layer_types(const Config& config, int64_t layers,
                                          const std::vector<std::string>& known);
// Whether each layer slides. Without "layer_types", all do but every `period`-th.
std::vector<bool> read_sliding_layers(const Config& config, int64_t layers, int64_t period);
// "attention_bias", and "mlp_bias" in a family that has it.
void read_llama_biases(const Config& config, bool in_mlp, DecoderSpec& spec);
// Gives "sliding_window" to the layers that "layer_types" marks, or without that key to those from `first`
// on.
void read_sliding_windows(const Config& config, int64_t first, DecoderSpec& spec);

Value llama_block(const Scope& s, Value x, Value angles, const LayerSpec& layer);
// The same, with other names for the tensors of the attention and the MLP.
Block llama_block_with(AttentionNames attention_names, MlpNames mlp_names, std::string mlp_module = "mlp");

// With LLaMA's tensor names outside the blocks.
Architecture build_llama_like(DecoderSpec spec, const Block& block = llama_block);

}  // namespace lathe
