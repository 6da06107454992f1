#pragma once

#include "adapters/adapter_extras.h"
#include "core/json_fwd.h"

// Training the embedding and the head beside LoRA, and saving them so that PEFT loads them.
namespace lathe {

// Adds to what `extras` has for training: the rows of `tokens`, or both tables `whole`.
void choose_trained_rows(AdapterExtras& extras, const Model& model, const std::vector<TokenId>& tokens,
                         bool whole);

// Makes the model train what `extras` says.
void train_tables(Model& model, const AdapterExtras& extras);

// Add to the trained parameters' tensors, and to adapter_config.json.
void add_table_tensors(const AdapterExtras& extras, std::vector<TensorToWrite>& tensors);
void add_table_settings(const AdapterExtras& extras, Json& config);

}  // namespace lathe
