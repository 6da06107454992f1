#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "data/examples/dataset.h"
#include "eval/metric.h"
#include "generate/sampling/sampling.h"
#include "models/model.h"

// What a metric asks of a model, read from files of rows. Needs only the model's config and tokenizer.
namespace lathe {

struct Choice {
  std::string text;
  std::vector<TokenId> ids;  // that follow the prompt; at least one
};

struct TaskRow {
  int64_t number = 0;             // among the rows of all the files
  std::vector<Example> examples;  // for the loss; the other metrics use the rest
  std::vector<TokenId> prompt;
  std::string answer;
  std::shared_ptr<const std::vector<Choice>> choices;
  size_t right_choice = 0;
};

struct Task {
  Metric metric = Metric::loss;
  std::vector<TaskRow> rows;
  Sampling sampling;             // if the metric generates
  bool may_cut_matches = false;  // its limit on new tokens may cut an answer that would be right
  int64_t longest = 1;           // the positions that one sequence takes
  std::string summary;           // for the log: how the rows were understood
};

// Examples as fine-tuning reads them, so that the loss is its validation loss.
Task loss_task(const Dataset& dataset, const Model& model);

// For the other metrics. If `is_chosen` is given, it picks rows by number, but a classifier's labels still
// come from all of them.
Task read_task(const std::vector<Path>& files, const ReadOptions& reading, const MetricOptions& options,
               const Model& model, const TextFormat& format, ThreadPool& threads,
               const std::function<bool(int64_t)>& is_chosen = {});

// Refuses a pipe. `reader` is the flag that reads it for a second time.
void require_rereadable(const std::vector<Path>& files, std::string_view reader);

}  // namespace lathe
