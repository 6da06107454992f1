#pragma once

#include <memory>
#include <string>
#include <vector>

#include "chat/options.h"
#include "core/options/fields.h"
#include "data/examples/dataset.h"
#include "models/lengths.h"
#include "train/jobs/validation_metric.h"
#include "train/run.h"

namespace lathe {

struct FinetuningSources {
  std::vector<Path> data, validation;  // files and folders
  double validation_share = 0;         // of `data`, held out
  MetricOptions metric;                // measured beside the validation loss
  ReadOptions reading;
  ChatOptions chat;
  int64_t max_length = 0;  // default: 2,048, or the model's positions if they are fewer
};

void add_finetuning_source_fields(Fields& fields, FinetuningSources& sources);

// Checks `sources`, and gives the model's format with their chat options.
TextFormat text_format_for(const FinetuningSources& sources, const Model& model, const RunOptions& run);

// Says of each of `rows` whether --val-split holds it out.
std::function<bool(int64_t row)> held_out_choice(int64_t rows, double share, uint64_t seed);

struct FinetuningData {
  std::shared_ptr<const ExampleStore> examples;  // that `data` trains on
  TrainingData data;
  std::string summary;  // for the log, or a dry run's report
  TextFormat text;      // that the examples were laid out in
};

// Needs only the model's config and tokenizer. A validation metric refers to `model`, which must stay.
FinetuningData load_finetuning_data(const FinetuningSources& sources, const Model& model,
                                    const RunOptions& run, DeviceContext& device);

}  // namespace lathe
