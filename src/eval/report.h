#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "eval/evaluator.h"
#include "eval/intervals.h"

namespace lathe {

struct Score {
  std::string name;
  Estimate own;
  std::optional<Estimate> base, difference;  // the difference is own minus base
};

struct Report {
  Metric metric = Metric::loss;
  int64_t rows = 0;
  std::vector<Score> scores;  // the metric, and then perplexity or choice_norm

  std::string json() const;   // one line
  std::string table() const;  // for a person
};

// `base` is empty, or holds the base model's results for the same rows.
Report report_of(Metric metric, std::span<const RowResult> own, std::span<const RowResult> base = {});

}  // namespace lathe
