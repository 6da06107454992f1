#pragma once

#include "checkpoints/gguf/config_reader.h"
#include "checkpoints/gguf/network.h"

// How llama.cpp runs each family. A describe function adds the settings and the tensor rules that are
// particular to its family, and refuses by name what llama.cpp would run differently. An import function
// turns those settings back into a config. Loading then takes the tensor rules from the describe function.
namespace lathe {

void describe_llama(GgufNetwork& network);
void describe_qwen2(GgufNetwork& network);
void describe_qwen3(GgufNetwork& network);
void describe_phi3(GgufNetwork& network);
void describe_granite(GgufNetwork& network);
void describe_smollm3(GgufNetwork& network);
void describe_olmo3(GgufNetwork& network);
void describe_ministral3(GgufNetwork& network);
void describe_gpt2(GgufNetwork& network);
void describe_gpt_neox(GgufNetwork& network);
void describe_gemma3(GgufNetwork& network);
void describe_gemma4(GgufNetwork& network);
void describe_lfm2(GgufNetwork& network);
void describe_qwen3_5(GgufNetwork& network);
void describe_qwen3_moe(GgufNetwork& network);
void describe_qwen3_5_moe(GgufNetwork& network);
void describe_gpt_oss(GgufNetwork& network);

void import_llama(GgufConfigReader& reader);
void import_qwen2(GgufConfigReader& reader);
void import_qwen3(GgufConfigReader& reader);
void import_phi3(GgufConfigReader& reader);
void import_granite(GgufConfigReader& reader);
void import_smollm3(GgufConfigReader& reader);
void import_olmo3(GgufConfigReader& reader);
void import_ministral3(GgufConfigReader& reader);
void import_gpt2(GgufConfigReader& reader);
void import_gpt_neox(GgufConfigReader& reader);
void import_gemma3(GgufConfigReader& reader);
void import_gemma4(GgufConfigReader& reader);
void import_lfm2(GgufConfigReader& reader);
void import_qwen3_5(GgufConfigReader& reader);
void import_qwen3_moe(GgufConfigReader& reader);
void import_qwen3_5_moe(GgufConfigReader& reader);
void import_gpt_oss(GgufConfigReader& reader);

struct GgufFamily {
  std::string_view model_type;    // of the text model, in config.json
  std::string_view architecture;  // in llama.cpp
  void (*describe)(GgufNetwork& network);
  // Null for a type whose files load as another, such as Mistral's as LLaMA.
  void (*read)(GgufConfigReader& reader) = nullptr;
  std::string_view class_name = {};  // in transformers, before "ForCausalLM"
};

inline constexpr GgufFamily kGgufFamilies[] = {
    {"llama", "llama", describe_llama, import_llama, "Llama"},
    {"mistral", "llama", describe_llama},
    {"ministral", "llama", describe_llama},
    {"ministral3", "mistral3", describe_ministral3, import_ministral3, "Ministral3"},
    {"qwen2", "qwen2", describe_qwen2, import_qwen2, "Qwen2"},
    {"qwen3", "qwen3", describe_qwen3, import_qwen3, "Qwen3"},
    {"phi3", "phi3", describe_phi3, import_phi3, "Phi3"},
    {"granite", "granite", describe_granite, import_granite, "Granite"},
    {"granitemoehybrid", "granite", describe_granite},
    {"smollm3", "smollm3", describe_smollm3, import_smollm3, "SmolLM3"},
    {"olmo3", "olmo2", describe_olmo3, import_olmo3, "Olmo3"},
    {"gpt2", "gpt2", describe_gpt2, import_gpt2, "GPT2"},
    {"gpt_neox", "gptneox", describe_gpt_neox, import_gpt_neox, "GPTNeoX"},
    {"gemma3_text", "gemma3", describe_gemma3, import_gemma3, "Gemma3"},
    {"gemma4_text", "gemma4", describe_gemma4, import_gemma4, "Gemma4"},
    {"gemma4_unified_text", "gemma4", describe_gemma4},
    {"lfm2", "lfm2", describe_lfm2, import_lfm2, "Lfm2"},
    {"qwen3_5_text", "qwen35", describe_qwen3_5, import_qwen3_5, "Qwen3_5"},
    {"qwen3_moe", "qwen3moe", describe_qwen3_moe, import_qwen3_moe, "Qwen3Moe"},
    {"qwen3_5_moe_text", "qwen35moe", describe_qwen3_5_moe, import_qwen3_5_moe, "Qwen3_5Moe"},
    {"gpt_oss", "gpt-oss", describe_gpt_oss, import_gpt_oss, "GptOss"},
};

}  // namespace lathe
