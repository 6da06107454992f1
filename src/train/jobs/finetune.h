#pragma once

#include <string>

#include "train/jobs/finetuning_data.h"
#include "train/method.h"
#include "train/run.h"

namespace lathe {

struct FinetuneOptions {
  std::string model;
  FinetuningSources sources;
  std::string prompt_style;  // default: the model's own
  Method method = Method::lora;
  LoraOptions lora;
  std::optional<DType> quantize;  // int8 or int4, for the frozen matrices
  RunOptions run;
};

// An adapter or a whole model, by the method.
void save_result(const FinetuneOptions& options, const Model& model, const ParameterStore& store,
                 const Path& folder);

RunResult finetune(DeviceContext& device, FinetuneOptions options);

}  // namespace lathe
