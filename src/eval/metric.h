#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "core/options/fields.h"

namespace lathe {

enum class Metric : uint8_t {
  loss,    // of the tokens that training would train
  exact,   // the greedy answer is the reference
  number,  // its final number is the reference's
  choice,  // the reference is the most likely of several choices
};

constexpr std::array<std::string_view, 4> kMetricNames{"loss", "exact", "number", "choice"};
constexpr std::string_view name_of(Metric metric) { return kMetricNames[static_cast<size_t>(metric)]; }
constexpr bool generates(Metric metric) { return metric == Metric::exact || metric == Metric::number; }

struct MetricOptions {
  Metric kind = Metric::loss;
  int64_t max_new_tokens = 0;  // default: by the longest reference
  std::vector<std::string> stop;
  std::vector<std::string> choice_keys;  // one that holds a list, or one for each choice
  std::vector<std::string> labels;       // the same choices for every row; default: the distinct answers
  bool letters = false;                  // list a row's choices in its prompt, and score their letters
};

// Each flag starts with `prefix`, which is "--" or "--val-". `help` is that of the metric itself.
void add_metric_fields(Fields& fields, MetricOptions& options, const std::string& prefix,
                       const std::string& help);

}  // namespace lathe
