#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "adapters/adapter_files.h"
#include "core/token_id.h"

// What adapter_config.json says, read as PEFT reads it.
namespace lathe {

// Before the name of the base's module, in each of a PEFT adapter's tensors.
constexpr const char* kPeftPrefix = "base_model.model.";

using Keys = std::initializer_list<std::string_view>;

// Refuses, by name, any setting but the common ones and `own` that could change the result.
void refuse_other_keys(const AdapterFiles& adapter, Keys own);

// PEFT's rule for a list of targets.
bool is_named_by(const std::string& module, const std::vector<std::string>& targets);

// Each function takes a module's name, such as "model.layers.0.self_attn.q_proj".
struct LoraConfig {
  std::function<bool(const std::string&)> is_target;
  std::function<bool(const std::string&)> is_saved;  // it is, or is inside, one of "modules_to_save"
  std::function<int64_t(const std::string&)> rank_of;
  std::function<float(const std::string&)> scale_of;
  bool is_dora = false;
  bool ties_weights = false;  // "ensure_weight_tying"
};

// `adapter` must outlive the result.
LoraConfig read_lora_config(const AdapterFiles& adapter);

// The module's "trainable_token_indices". A plain list belongs to the token embedding.
std::vector<TokenId> trainable_tokens(const AdapterFiles& adapter, const std::string& module,
                                      bool is_embedding);

}  // namespace lathe
