#pragma once

#include <optional>

#include "core/options/fields.h"
#include "eval/task.h"
#include "train/run.h"

// --val-metric: what `lathe eval` measures, on the weights that are being trained.
namespace lathe {

void add_validation_metric_fields(Fields& fields, MetricOptions& options);

struct HeldOutRows {
  const std::vector<Path>& files;
  const ReadOptions& reading;
  const std::vector<Example>* split = nullptr;  // if given, only the rows of these examples are held out
};

// Nothing for the loss, which every run measures. `model` must stay, and may still gain its weights and
// adapter.
std::optional<ValidationMetric> validation_metric(const MetricOptions& options, const HeldOutRows& rows,
                                                  const Model& model, const TextFormat& format,
                                                  DeviceContext& device);

}  // namespace lathe
