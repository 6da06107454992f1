#pragma once

#include <memory>
#include <string>

#include "formats/safetensors.h"
#include "models/config.h"

// Finding and reading adapters. Whatever the source, the result is in one of two forms.
//
// PEFT's, with its config keys and tensor names: "peft_type" is "LORA" or "ADAPTION_PROMPT".
//
// Lathe's own, for LLaMA-Adapter. Its config has
//   peft_type                           "LATHE_ADAPTER" or "LATHE_ADAPTER_V2"
//   format_version                      1
//   prompt_length, first_layer          each layer from that index up has a prompt of that many vectors
//   base_model_name_or_path, revision   optional, as in PEFT
// and its tensors are named after the base model's modules, with no prefix:
//   model.layers.N.self_attn.adapter_prompt   [prompt_length, width]
//   model.layers.N.self_attn.adapter_gate     [query heads]
// Version 2 adds, for each linear module such as model.layers.N.self_attn.q_proj, and for lm_head,
//   MODULE.adapter_scale, MODULE.adapter_bias   [outputs]
// and every norm's tensors under the base's own names, which they replace.
namespace lathe {

struct AdapterFiles {
  Path origin;              // a folder or a file
  std::string config_file;  // for errors
  std::shared_ptr<const Json> json;
  TensorFiles weights;

  Config config() const { return {*json, config_file}; }
};

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightFile = "adapter_model.safetensors";

}  // namespace lathe
