#pragma once

#include "checkpoints/gguf/network.h"

// How llama.cpp runs each family. A function adds the settings and the tensor rules that are particular to
// its family, and refuses by name what llama.cpp would run differently.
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

struct GgufFamily {
  std::string_view model_type;    // of the text model, in config.json
  std::string_view architecture;  // in llama.cpp
  void (*describe)(GgufNetwork& network);
};

inline constexpr GgufFamily kGgufFamilies[] = {
    {"llama", "llama", describe_llama},
    {"mistral", "llama", describe_llama},
    {"ministral", "llama", describe_llama},
    {"ministral3", "mistral3", describe_ministral3},
    {"qwen2", "qwen2", describe_qwen2},
    {"qwen3", "qwen3", describe_qwen3},
    {"phi3", "phi3", describe_phi3},
    {"granite", "granite", describe_granite},
    {"granitemoehybrid", "granite", describe_granite},
    {"smollm3", "smollm3", describe_smollm3},
    {"olmo3", "olmo2", describe_olmo3},
    {"gpt2", "gpt2", describe_gpt2},
    {"gpt_neox", "gptneox", describe_gpt_neox},
    {"gemma3_text", "gemma3", describe_gemma3},
    {"gemma4_text", "gemma4", describe_gemma4},
    {"gemma4_unified_text", "gemma4", describe_gemma4},
    {"lfm2", "lfm2", describe_lfm2},
    {"qwen3_5_text", "qwen35", describe_qwen3_5},
    {"qwen3_moe", "qwen3moe", describe_qwen3_moe},
    {"qwen3_5_moe_text", "qwen35moe", describe_qwen3_5_moe},
    {"gpt_oss", "gpt-oss", describe_gpt_oss},
};

}  // namespace lathe
