#pragma once

#include <optional>
#include <string>

#include "train/jobs/tuning_job.h"
#include "train/rl/rollouts.h"

namespace lathe {

struct DistillOptions {
  FinetuneOptions tuning = post_training_defaults();
  std::string teacher;
  std::optional<Quantization> quantize_teacher;
  bool on_given_answers = false;  // those of the rows, and not the student's samples
  double beta = 1;
  RolloutOptions rollouts{.samples = 1};  // its temperature is the loss's too
};

void add_distill_fields(Fields& fields, DistillOptions& options);

RunResult distill(DeviceContext& device, DistillOptions options);

}  // namespace lathe
