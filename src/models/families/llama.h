#pragma once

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
// Also reads LLaMA's RMS norms, gated activation and RoPE. There are no biases and no sliding windows.
DecoderSpec read_llama_spec(const Config& config, const HeadDefaults& defaults);
// Gives "sliding_window" to the layers that "layer_types" marks, or without that key to those from `first`
// on.
void read_sliding_windows(const Config& config, int64_t first, DecoderSpec& spec);

// With LLaMA's block and tensor names.
Architecture build_llama_like(DecoderSpec spec);

inline constexpr GgufName kLlamaGgufNames[] = {{"embed_tokens", "token_embd"},
                                               {"model.norm", "output_norm"},
                                               {"lm_head", "output"},
                                               {"input_layernorm", "attn_norm"},
                                               {"q_proj", "attn_q"},
                                               {"k_proj", "attn_k"},
                                               {"v_proj", "attn_v"},
                                               {"q_norm", "attn_q_norm"},
                                               {"k_norm", "attn_k_norm"},
                                               {"o_proj", "attn_output"},
                                               {"post_attention_layernorm", "ffn_norm"},
                                               {"gate_proj", "ffn_gate"},
                                               {"up_proj", "ffn_up"},
                                               {"down_proj", "ffn_down"}};

void check_silu_for_gguf(const Config& config, const DecoderSpec& spec);

inline constexpr GgufFamily kLlamaGguf{.architecture = "llama",
                                       .names = kLlamaGgufNames,
                                       .check = check_silu_for_gguf,
                                       .interleaves_rope = true,
                                       .reads_rope_freqs = true};

}  // namespace lathe
