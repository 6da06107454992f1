#pragma once

#include "adapters/adapter_extras.h"
#include "adapters/peft_config.h"
#include "adapters/weight_views.h"

// Loads PEFT's LoRA adapters. LoRA on the linear layers of blocks runs beside the weights. Everything else
// that such an adapter holds becomes views, which take the place of the base's tensors.
namespace lathe {

constexpr const char* kTokenRowsEnding = ".token_adapter.trainable_tokens_delta";

// These remove the tensors that they use from `adapter`.
void attach_lora(Model& model, AdapterFiles& adapter, AdapterUse use, AdapterExtras& extras);
// For the embeddings and the head. It may resize the vocabulary and untie the head.
void change_tables(Model& model, AdapterFiles& adapter, const LoraConfig& lora, AdapterUse use,
                   AdapterExtras& extras);

// `name` lacks PEFT's prefix. Refuses a tensor that is missing or has another shape.
StoredTensor take_tensor(AdapterFiles& adapter, const std::string& name, const std::vector<int64_t>& shape,
                         const Model& model);
// DoRA's, of a module with `size` outputs.
StoredTensor take_magnitude(AdapterFiles& adapter, const std::string& module, int64_t size,
                            const Model& model);

// Makes one of the base's parameters a trained one of the adapter, as "modules_to_save" does.
void train_saved_module(Model& model, Parameter& parameter);

// Checks that the adapter's remaining tensors are those of the trained parameters and of those from `first`
// on.
void match_adapter_tensors(Model& model, size_t first, const AdapterFiles& adapter);

// For a setting that Lathe runs and merges, but cannot train.
[[noreturn]] void refuse_to_train(const AdapterFiles& adapter, const std::string& key,
                                  const std::string& what);

}  // namespace lathe
