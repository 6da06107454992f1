#pragma once

#include "adapters/adapter.h"
#include "checkpoints/load.h"
#include "cli/flags/data_flags.h"
#include "cli/flags/flags.h"
#include "generate/sampling.h"
#include "train/jobs/finetune.h"

// Flags that several commands have.
namespace lathe::cli {

// Bounds sizes that multiply into memory requests.
constexpr Range kSize{1, 1 << 24};

void add_model_flags(Flags& flags, ModelChoice& choice);
// Those of them that do not name an adapter.
void add_base_flags(Flags& flags, ModelChoice& choice);
// --context, which is 0 until resolve_context() has seen the model.
void add_context_flag(Flags& flags, int64_t& context, const std::string& meaning);
void add_sampling_flags(Flags& flags, Sampling& sampling);
void add_quantize_flag(Flags& flags, std::optional<DType>& quantize, const std::string& help);
void add_method_flags(Flags& flags, Method& method, LoraOptions& lora);
void check_method_flags(const Flags& flags, Method method);
void add_memory_flags(Flags& flags, int64_t& max_tokens, std::optional<Recompute>& recompute);

}  // namespace lathe::cli
