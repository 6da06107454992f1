#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "lathe/model.h"

namespace lathe::api {

struct Evaluation {
  std::filesystem::path data;   // for several files, give the option "data" a list
  std::string metric = "loss";  // or "exact", "number" or "choice"
  Options options = {};         // any flag of `lathe eval`
};

// With its 95% confidence interval. The bounds of a single row's loss are NaN.
struct Estimate {
  double value = 0, low = 0, high = 0;
};

// The keys are the metric's name, with "perplexity" beside "loss" and "choice_norm" beside "choice".
struct Evaluated {
  int64_t rows = 0;
  std::map<std::string, Estimate> metrics;
  // Empty without an adapter. The difference is the adapter's value minus the base's; perplexity has none.
  std::map<std::string, Estimate> base, difference;
};

// Does what `lathe eval` does. `model` may be empty if the adapter names its base.
Evaluated evaluate(const std::string& model, const Evaluation& run, const Loading& loading = {},
                   const Hardware& hardware = {}, const Poll& poll = {});

}  // namespace lathe::api
