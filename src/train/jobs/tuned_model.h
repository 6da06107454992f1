#pragma once

#include "train/jobs/finetune.h"

// The model that fine-tuning works on, for the job and for the API's Trainer.
namespace lathe {

// With its adapter, prompt style and new tokens. If there is no adapter and no new token, the weights are not
// fetched yet. Completes `options` from the adapter, and gives them their default learning rate.
Model open_for_tuning(FinetuneOptions& options, AdapterExtras& extras);

// Marks or adds what is trained. The model must have its weights.
void make_trainable(Model& model, const FinetuneOptions& options, const AdapterExtras& extras);

// An adapter or a whole model, by the method.
void save_result(const FinetuneOptions& options, const Model& model, const AdapterExtras& extras,
                 const ParameterReader& read, const Path& folder);

}  // namespace lathe
