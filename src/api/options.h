#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoints/load.h"
#include "core/error.h"
#include "core/options/fields.h"
#include "eval/job.h"
#include "generate/draft/options.h"
#include "generate/sampling/sampling.h"
#include "lathe/evaluation.h"
#include "lathe/training.h"
#include "runtime/device_context.h"
#include "train/jobs/distill.h"
#include "train/jobs/finetune.h"
#include "train/jobs/grpo.h"
#include "train/jobs/preferences.h"
#include "train/jobs/pretrain.h"

// Checks the public options, and turns them into the engine's.
namespace lathe::api {

template <class T>
T in_range(std::string_view name, T value, double least, double most) {
  if (static_cast<double>(value) >= least && static_cast<double>(value) <= most) return value;
  fail_input("{} is {}. Give a number from {} to {}.", name, value, least, most);
}

template <class T>
std::optional<T> in_range(std::string_view name, std::optional<T> value, double least, double most) {
  if (value) in_range(name, *value, least, most);
  return value;
}

struct Generation {
  lathe::Sampling sampling;
  int64_t samples = 1, batch = 64;
  DraftOptions draft;
};

enum class OptionsOf : uint8_t {
  hardware,
  loading,
  sampling,
  trainer,
  finetune,
  pretrain,
  evaluate,
  dpo,
  kto,
  grpo,
  distill
};

// The options that one part of the API takes, and the engine's struct that they fill.
class OptionTable {
 public:
  explicit OptionTable(OptionsOf part);

  // Null if this part does not take the option.
  Field* find(std::string_view name);
  // What to tell someone who gave a name that find() does not know. It is empty, or starts with a space.
  std::string advice(const std::string& name);
  std::vector<const Field*> offered();

  // `typed` are the typed fields of the public structs, which count as given only if they change something.
  void set(const Options& typed, const Options& named);

  // What this part shares with finetune.
  FinetuneOptions& tuning();

  DeviceOptions device;
  ModelChoice model;
  Generation generation;
  FinetuneOptions finetune;
  PretrainOptions pretrain;
  EvalOptions evaluation;
  DpoOptions dpo;
  KtoOptions kto;
  GrpoOptions grpo;
  DistillOptions distill;

 private:
  Field& require(const std::string& name);

  OptionsOf part_;
  Shape shape_;
  Fields fields_;
};

DeviceOptions device_options(const Hardware& hardware);
ModelChoice model_choice(const std::string& name, const Loading& loading);
Generation generation_options(const Sampling& sampling);
FinetuneOptions trainer_options(const std::string& model, const Training& training);
// For finetune, or a job that takes its options. Returns table.tuning().
FinetuneOptions& set_job_options(OptionTable& table, const std::string& model, const Training& training,
                                 const Finetuning& run);
PretrainOptions pretrain_options(const Pretraining& run);
EvalOptions eval_options(const std::string& model, const Loading& loading, const Evaluation& run);

// `given`, checked against the model's positions, or the default if it is 0.
int64_t length_for(const lathe::Model& model, int64_t given, const std::string& name);

}  // namespace lathe::api
