#include "eval/task.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "chat/reasoning.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "data/examples/packing.h"
#include "data/readers/data_files.h"
#include "data/readers/records.h"
#include "eval/row_encoding.h"
#include "models/lengths.h"

namespace lathe {
namespace {

class TaskReader {
 public:
  TaskReader(const MetricOptions& options, const Model& model, const TextFormat& format)
      : options_(options), model_(model), format_(format), task_{options.kind} {}

  void add_file(const Path& path, const ReadOptions& reading, ThreadPool& threads,
                const std::function<bool(int64_t)>& is_chosen) {
    RecordFile file(path, true, reading);
    std::optional<ChoiceShape> choice_shape;
    RowShape shape;
    file.visit(0, [&](const Json& row) {
      if (options_.kind == Metric::choice && options_.labels.empty())
        choice_shape = find_choice_shape(row, reading.keys, options_.choice_keys);
      if (choice_shape) return;
      if (options_.letters)
        fail_input("--letters needs each row's own choices. Name them with --choices-key.");
      shape = find_example_shape(row, reading.keys);
    });
    AnswerForm form;
    std::vector<AnswerReadings> readings;  // of the chosen rows
    for (;; file.next_block()) {
      std::vector<std::optional<ParsedRow>> block(file.size());
      file.visit_all(threads, [&](int64_t i, const Json& json) {
        if (is_chosen && !is_chosen(rows_ + i) && options_.kind != Metric::choice) return;
        block[i] = choice_shape ? parse_choice_row(json, *choice_shape, options_.letters, format_)
                                : parse_question(json, shape, options_, format_);
        if (block[i] && block[i]->row.prompt.empty())
          fail_input("the prompt is empty. Fill it in or remove the row.");
      });
      for (int64_t i = 0; i < file.size(); ++i, ++rows_) {
        if (!block[i]) continue;
        const std::string place = place_in(path, file.line(i));
        if (choice_shape) form.add(block[i]->readings, place);
        if (!choice_shape && options_.kind == Metric::choice)
          labels_.emplace(block[i]->row.answer, block[i]->spelling);
        if (is_chosen && !is_chosen(rows_)) continue;
        readings.push_back(block[i]->readings);
        longest_answer_ = std::max(longest_answer_, block[i]->answer_tokens);
        task_.rows.emplace_back(std::move(block[i]->row)).number = rows_;
        places_.push_back(place);
      }
      if (file.is_last_block()) break;
    }
    if (!choice_shape) return;
    const size_t settled = form.settle(path.string()), first = task_.rows.size() - readings.size();
    for (size_t i = 0; i < readings.size(); ++i)
      task_.rows[first + i].right_choice = readings[i][settled].value();
    task_.summary =
        fmt::format("choices under {}, with {} under {}", fmt::join(choice_shape->choice_keys, ", "),
                    kAnswerForms[settled], choice_shape->answer_key);
  }

  Task finish() {
    if (task_.rows.empty()) fail_input("every row is marked as bad, so there is nothing to evaluate.");
    if (!labels_.empty()) offer_labels();
    if (generates(task_.metric)) choose_sampling();
    LengthCheck lengths(model_);
    for (size_t i = 0; i < task_.rows.size(); ++i) {
      const TaskRow& row = task_.rows[i];
      std::string where = places_[i] + ": this row";
      int64_t length = std::ssize(row.prompt);
      model_.check_ids(row.prompt, where);
      for (size_t choice = 0; row.choices && choice < row.choices->size(); ++choice) {
        const std::vector<TokenId>& ids = (*row.choices)[choice].ids;
        model_.check_ids(ids, where);
        length = std::max(length, std::ssize(row.prompt) + std::ssize(ids) - 1);
      }
      lengths.add(length, [&] { return where; });
      if (generates(task_.metric)) length += task_.sampling.max_new_tokens - 1;
      task_.longest = std::max(task_.longest, std::min(length, model_.architecture.position_limit()));
    }
    lengths.warn_if_past_context();
    if (const int64_t left_out = rows_ - std::ssize(task_.rows); left_out > 0)
      task_.summary += fmt::format("; {} rows that are marked as bad are left out", format_count(left_out));
    return std::move(task_);
  }

 private:
  void offer_labels() {
    for (const std::string& label : options_.labels) labels_.emplace(label, label);
    if (labels_.size() < 2)
      fail_input("every answer is \"{}\", which leaves no choice. List the labels with --choices.",
                 labels_.begin()->first);
    if (options_.labels.empty() && labels_.size() > 100 && 2 * std::ssize(labels_) > rows_) {
      fail_input(
          "the {} rows have {} distinct answers, so these are hardly a classifier's labels. Name each row's "
          "choices with --choices-key, list the labels with --choices, or use the metric exact.",
          rows_, labels_.size());
    }
    const auto choices = std::make_shared<std::vector<Choice>>();
    for (const auto& [label, spelling] : labels_) choices->push_back({label, label_ids(spelling, format_)});
    for (TaskRow& row : task_.rows) {
      if (row.choices) continue;
      row.choices = choices;
      row.right_choice = std::distance(labels_.begin(), labels_.find(row.answer));
    }
    task_.summary = fmt::format("a choice among {} labels", labels_.size());
  }

  // A longer answer than the reference cannot match it exactly, unless the model reasons first.
  void choose_sampling() {
    const bool reasons = format_.chat && format_.chat->mentions(kThinkClose);
    const int64_t usual =
        task_.metric == Metric::exact ? longest_answer_ + 8 : std::max<int64_t>(2 * longest_answer_, 256);
    const int64_t limit =
        options_.max_new_tokens > 0 ? options_.max_new_tokens : usual + (reasons ? 1024 : 0);
    task_.sampling = {
        .max_new_tokens = limit, .temperature = 0, .repetition_penalty = 1, .stop = options_.stop};
    task_.may_cut_matches = reasons || task_.metric == Metric::number || limit < usual;
    task_.summary = fmt::format("greedy answers of up to {} tokens", limit);
  }

  const MetricOptions& options_;
  const Model& model_;
  const TextFormat& format_;
  Task task_;
  std::vector<std::string> places_;            // by row of the task
  std::map<std::string, std::string> labels_;  // each with its first spelling
  int64_t rows_ = 0, longest_answer_ = 0;
};

}  // namespace

Task loss_task(const Dataset& dataset, const Model& model) {
  Task task;
  int64_t tokens = 0;
  LengthCheck lengths(model);
  for (size_t index = 0; index < dataset.examples.size(); ++index) {
    Example example = dataset.examples[index];
    std::string where = dataset.place_of(index) + ": this row";
    model.check_ids(example.ids, where);
    lengths.add(rows_needed(example), [&] { return where; });
    task.longest = std::max(task.longest, rows_needed(example));
    tokens += trained_tokens(example);
    // Each piece of a text file counts as a row.
    if (task.rows.empty() || example.row < 0 || example.row != task.rows.back().number)
      task.rows.push_back({example.row});
    task.rows.back().examples.push_back(std::move(example));
  }
  lengths.warn_if_past_context();
  task.summary = fmt::format("{} tokens are scored", format_count(tokens));
  return task;
}

Task read_task(const std::vector<Path>& files, const ReadOptions& reading, const MetricOptions& options,
               const Model& model, const TextFormat& format, ThreadPool& threads,
               const std::function<bool(int64_t)>& is_chosen) {
  TaskReader reader(options, model, format);
  for (const Path& file : files) reader.add_file(file, reading, threads, is_chosen);
  return reader.finish();
}

void require_rereadable(const std::vector<Path>& files, std::string_view reader) {
  for (const Path& file : files) {
    if (!std::filesystem::is_regular_file(file))
      fail_input("{}: {} reads the data again, which a pipe does not allow. Save it to a file.",
                 file.string(), reader);
  }
}

}  // namespace lathe
