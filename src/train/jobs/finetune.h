#pragma once

#include <set>
#include <string>

#include "train/jobs/finetuning_data.h"
#include "train/jobs/start.h"
#include "train/method.h"
#include "train/run.h"

namespace lathe {

struct FinetuneOptions {
  std::string model;
  FinetuningSources sources;
  std::string prompt_style;  // default: the model's own
  Method method = Method::lora;
  LoraOptions lora;
  std::optional<Quantization> quantize;  // for the frozen matrices
  RunOptions run;
  StartOptions start;
  std::set<std::string> given;  // the flags that the user set, which an adapter may not overrule
};

RunResult finetune(DeviceContext& device, FinetuneOptions options);

}  // namespace lathe
