#pragma once

#include <functional>
#include <memory>
#include <string>

#include "train/jobs/finetune.h"

// What finetune and the jobs with other objectives share: opening the model, the method, and saving the
// result.
namespace lathe {

struct JobData {
  TrainingData data;
  std::string summary;  // for the log, or a dry run's report; ends in a newline
  Settings settings;    // of the job's own options, which a resumed run must keep
  std::shared_ptr<const ExampleStore> examples = {};  // if given, they are searched for untrained tokens
  bool trains_on_samples = false;                     // of its own
};

struct TuningJob {
  // Gets the model with its config and tokenizer, and the completed options. Both stay until the run ends,
  // and the model gains its weights and adapter in the meantime.
  std::function<JobData(const Model& model, const FinetuneOptions& options)> load;
  double (*default_rate)(Method method) = default_learning_rate;
  // If set, the run trains on the model that this returns, whose list of parameters starts with the given
  // one's. The given one is what it saves.
  std::function<Model(Model model)> add_teacher = {};
};

// TRL's, where they differ from finetune's: the rate decays linearly. No job with an objective has a warm-up
// unless it is asked for.
FinetuneOptions post_training_defaults();

RunResult run_tuning_job(DeviceContext& device, FinetuneOptions options, const TuningJob& job);

}  // namespace lathe
