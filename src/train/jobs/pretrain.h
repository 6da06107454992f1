#pragma once

#include <optional>
#include <string>

#include "models/presets.h"
#include "train/jobs/pretraining_data.h"
#include "train/jobs/start.h"

namespace lathe {

struct PretrainOptions {
  // The model is one of these three.
  std::string model;   // continues from its weights
  std::string preset;  // a preset or a config.json
  std::optional<Shape> shape;
  int64_t vocabulary_multiple = 1;  // pads the vocabulary of a shape

  std::string tokenizer;  // default: the model's own; for a new one, none with corpora, else bytes
  Path vocabulary_file, merges_file;  // or GPT-2's two files
  std::optional<TokenId> end_token;   // of corpora that come without a tokenizer

  PretrainingSources sources;
  bool skip_held_out = false;        // validation and test data are kept from training, but not scored
  bool may_lack_validation = false;  // then validate_every is no reason to demand any
  RunOptions run{.train = {.batch = 16, .weight_decay = 0.1, .beta2 = 0.95}};
  StartOptions start;  // an adapter stands for its base as `model`
};

RunResult pretrain(DeviceContext& device, PretrainOptions options);

}  // namespace lathe
