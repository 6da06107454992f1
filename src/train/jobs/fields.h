#pragma once

#include "core/options/fields.h"
#include "train/jobs/finetune.h"
#include "train/jobs/pretrain.h"

// The options of each job. Both tables include those of options.run.
namespace lathe {

void add_finetune_fields(Fields& fields, FinetuneOptions& options);
// The same for a job with another objective, whose options start as post_training_defaults().
void add_finetune_fields(Fields& fields, FinetuneOptions& options, const std::string& default_rate);
// If any of the shape's options is given, Fields::resolve() makes `shape` the model.
void add_pretrain_fields(Fields& fields, PretrainOptions& options, Shape& shape);

// What a job adds to the settings of options.run.
Settings job_settings(FinetuneOptions options, const AdapterExtras& extras = {});
Settings job_settings(PretrainOptions options, const AdapterExtras& extras = {});

}  // namespace lathe
