#pragma once

#include "core/options/fields.h"
#include "train/jobs/tuning_job.h"
#include "train/preferences/losses.h"

// The jobs that train on preference rows.
namespace lathe {

struct DpoOptions {
  FinetuneOptions tuning = post_training_defaults();  // its batch counts pairs
  DpoLossOptions loss;
};

struct KtoOptions {
  FinetuneOptions tuning = post_training_defaults();  // its batch counts answers
  KtoLossOptions loss;
};

void add_dpo_fields(Fields& fields, DpoOptions& options);
void add_kto_fields(Fields& fields, KtoOptions& options);

RunResult dpo(DeviceContext& device, DpoOptions options);
RunResult kto(DeviceContext& device, KtoOptions options);

}  // namespace lathe
