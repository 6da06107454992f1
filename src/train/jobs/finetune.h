#pragma once

#include <string>

#include "data/examples/dataset.h"
#include "train/method.h"
#include "train/run.h"

namespace lathe {

struct FinetuneOptions {
  std::string model;
  std::vector<Path> data, validation_data;  // files and folders
  double validation_share = 0;              // of `data`, held out
  RowKeys keys;
  std::string prompt_style;  // default: the model's own
  int64_t max_length = 0;    // default: 2,048, or the model's positions if they are fewer
  Method method = Method::lora;
  LoraOptions lora;
  std::optional<DType> quantize;  // int8 or int4, for the frozen matrices
  RunOptions run;
};

int64_t default_max_length(const Model& model);

// An adapter or a whole model, by the method.
void save_result(const FinetuneOptions& options, const Model& model, const ParameterStore& store,
                 const Path& folder);

RunResult finetune(DeviceContext& device, FinetuneOptions options);

}  // namespace lathe
