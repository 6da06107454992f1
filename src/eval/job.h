#pragma once

#include <vector>

#include "checkpoints/load.h"
#include "eval/report.h"

namespace lathe {

struct EvalOptions {
  ModelChoice model;
  std::vector<Path> data;
  ReadOptions reading;
  MetricOptions metric;
  int64_t max_length = 0;  // of an example for the loss; default: fine-tuning's
  int64_t batch = kRowsAtOnce;
  bool raw = false;
  bool compares = true;  // an adapter with its base
  Path out;              // for each row's result
  bool overwrite = false;
};

void add_eval_fields(Fields& fields, EvalOptions& options);

// What `lathe eval` does. Every rank calls it, and gets the same report.
Report evaluate(DeviceContext& device, const EvalOptions& options);

}  // namespace lathe
