#include "train/jobs/finetuning_data.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/progress.h"
#include "core/random.h"
#include "data/examples/key_fields.h"
#include "data/examples/packing.h"
#include "data/preferences/preference_rows.h"
#include "data/readers/data_files.h"
#include "text/utf8.h"

namespace lathe {
namespace {

std::string marked_text(const Example& example, const Tokenizer& tokenizer) {
  std::string text;
  for (size_t i = 0; i < example.ids.size(); ++i) {
    if (example.trained[i] && !example.trained[i - 1]) text += "⟦";
    text += tokenizer.token_bytes(example.ids[i], i == 0);
    if (example.trained[i] && (i + 1 == example.ids.size() || !example.trained[i + 1])) text += "⟧";
  }
  return repair_utf8(text);
}

template <class Examples>
std::string counts_of(const Examples& examples) {
  int64_t tokens = 0, trained = 0, longest = 0;
  for (const Example& example : examples) {
    tokens += std::ssize(example.ids);
    trained += trained_tokens(example);
    longest = std::max(longest, std::ssize(example.ids));
  }
  return fmt::format("{} examples, {} tokens, {} trained, longest {}", format_count(std::ssize(examples)),
                     format_count(tokens), format_count(trained), format_count(longest));
}

// Moves the examples of a seeded choice of rows out. Those of one chat overlap, so they stay together.
std::vector<Example> hold_out(ExampleStore& examples, double share, uint64_t seed) {
  std::vector<bool> starts_row(examples.size());
  for (size_t i = 0; i < examples.size(); ++i)
    starts_row[i] = i == 0 || examples.row(i) < 0 || examples.row(i) != examples.row(i - 1);
  const int64_t total = std::count(starts_row.begin(), starts_row.end(), true);
  const auto is_held_out = held_out_choice(total, share, seed);
  int64_t row = -1;
  return examples.take([&](int64_t index) { return is_held_out(row += starts_row[index]); });
}

std::string first_row_shown(const ExampleStore& examples, const std::string& place,
                            const Tokenizer& tokenizer, bool are_preferences) {
  constexpr size_t kMostShown = 4;
  size_t count = 1;
  while (count < examples.size() && examples.row(0) >= 0 && examples.row(count) == examples.row(0)) ++count;
  std::string text = fmt::format("The {} {}, with trained tokens in ⟦ ⟧:\n\n",
                                 count == 1 ? "example" : fmt::format("{} examples", count), place);
  for (size_t i = 0; i < std::min(count, kMostShown); ++i) {
    if (are_preferences) text += is_preferred(examples[i]) ? "Preferred:\n" : "Not preferred:\n";
    text += marked_text(examples[i], tokenizer) + "\n\n";
  }
  return text;
}

}  // namespace

void add_finetuning_source_fields(Fields& f, FinetuningSources& o) {
  f.group("Data");
  f.add("--data", o.data, "Files or folders of chats, Alpaca, prompt/completion or text");
  f.required();
  f.add("--val-data", o.validation, "Examples to report a validation loss on");
  f.add("--val-split", o.validation_share, kBelowOne, "Or hold out this fraction of --data");
  add_validation_metric_fields(f, o.metric);
  add_row_key_fields(f, o.reading.keys);
  f.add("--weight-key", o.reading.keys.weight, "The key of a row's weight in the loss; 0 leaves the row out");
  add_encoding_field(f, o.reading.encoding);
  add_chat_fields(f, o.chat);
  f.add("--max-length", o.max_length, {2, kSize.most},
        "Truncate examples to this many tokens (default: 2048, or the model's positions if fewer)")
      .for_trainer();
}

TextFormat text_format_for(const FinetuningSources& sources, const Model& model, const RunOptions& run) {
  if (sources.validation_share > 0 && !sources.validation.empty())
    fail_input("give --val-data or --val-split, not both.");
  model.check_length(sources.max_length, "--max-length");
  TextFormat text = model.required_text();
  apply_chat_options(text, sources.chat);
  // A template may print the date, and a run that resumes tomorrow must see the same examples.
  if (text.chat && run.started != 0) text.chat = text.chat->at_time(run.started);
  return text;
}

std::function<bool(int64_t)> held_out_choice(int64_t rows, double share, uint64_t seed) {
  const int64_t count = std::max<int64_t>(std::llround(share * static_cast<double>(rows)), 1);
  if (count >= rows)
    fail_input("--val-split {} leaves none of the {} rows to train on. Lower it.", share, rows);
  const uint64_t key = random_bits(seed, hash_text("validation"));
  return [=](int64_t row) { return shuffled(row, rows, key) < count; };
}

FinetuningData load_finetuning_data(const FinetuningSources& sources, const Model& model,
                                    const RunOptions& run, DeviceContext& device) {
  TextFormat text = text_format_for(sources, model, run);
  const int64_t max_length = sources.max_length > 0 ? sources.max_length : default_max_length(model);
  TrainingData data;
  LengthCheck lengths(model);
  ReadOptions reading = sources.reading;
  const auto load = [&](const std::vector<Path>& paths) {
    Dataset dataset = load_dataset(paths, reading, text, max_length, device.threads);
    for (size_t index = 0; index < dataset.examples.size(); ++index) {
      const Example example = dataset.examples[index];
      const std::string where = dataset.place_of(index) + ": this row";
      model.check_ids(example.ids, where);
      lengths.add(rows_needed(example), [&] { return std::string_view(where); });
      data.longest = std::max(data.longest, rows_needed(example));
    }
    return dataset;
  };
  const std::vector<Path> files = data_files(sources.data),
                          validation_files = data_files(sources.validation, DatasetSplit::validation);
  Dataset dataset = load(files);
  reading.keys.weight_is_optional = true;
  const auto examples = std::make_shared<ExampleStore>(std::move(dataset.examples));
  if (!sources.validation.empty()) data.validation = load(validation_files).examples.take_all();
  if (sources.validation_share > 0)
    data.validation = hold_out(*examples, sources.validation_share, run.train.seed);
  const HeldOutRows held_out = sources.validation_share > 0
                                   ? HeldOutRows{files, sources.reading, &data.validation}
                                   : HeldOutRows{validation_files, sources.reading};
  data.metric = validation_metric(sources.metric, held_out, model, text, device);
  lengths.warn_if_past_context();
  data.size = std::ssize(*examples);
  data.identity = identity_of(*examples);
  data.is_uneven = true;
  data.at = [examples](const SampleIndex& index) { return examples->at(index.example); };

  std::string summary;
  if (run.dry_run) {
    const std::string place =
        fmt::format("on {} {}", unit_of_places(dataset.files.begin()->second), examples->line(0));
    summary = first_row_shown(*examples, place, *text.tokenizer, reading.use != RowUse::examples);
  }
  summary += fmt::format("data: {} rows; {}; {} cut at {} tokens, {} dropped\n", dataset.kind,
                         counts_of(*examples), dataset.truncated, max_length, dataset.dropped_lines.size());
  if (!data.validation.empty()) summary += fmt::format("validation: {}\n", counts_of(data.validation));
  return {examples, std::move(data), std::move(summary), std::move(text)};
}

}  // namespace lathe
