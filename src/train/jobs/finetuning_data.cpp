#include "train/jobs/finetuning_data.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/progress.h"
#include "core/random.h"
#include "data/examples/packing.h"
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

// Moves a seeded choice of the examples out.
std::vector<Example> hold_out(ExampleStore& examples, double share, uint64_t seed) {
  const int64_t total = std::ssize(examples),
                count = std::max<int64_t>(std::llround(share * static_cast<double>(total)), 1);
  if (count >= total)
    fail_input("--val-split {} leaves none of the {} examples to train on. Lower it.", share, total);
  const uint64_t key = random_bits(seed, hash_text("validation"));
  return examples.take([&](int64_t index) { return shuffled(index, total, key) < count; });
}

}  // namespace

void add_finetuning_source_fields(Fields& f, FinetuningSources& o) {
  f.group("Data");
  f.add("--data", o.data, "Files or folders of chats, Alpaca, prompt/completion or text: JSONL, JSON or CSV");
  f.required();
  f.add("--val-data", o.validation, "Examples to report a validation loss on");
  f.add("--val-split", o.validation_share, kBelowOne, "Or hold out this fraction of --data");
  f.add("--prompt-key", o.reading.keys.prompt, "The key of a row's prompt, such as instances.0.input");
  f.add("--completion-key", o.reading.keys.completion, "The key of a row's completion");
  f.add("--text-key", o.reading.keys.text, "Or the key of a text that is trained whole");
  f.add("--max-length", o.max_length, {2, kSize.most},
        "Truncate examples to this many tokens (default: 2048, or the model's positions if fewer)")
      .for_trainer();
}

int64_t default_max_length(const Model& model) {
  return std::min<int64_t>(model.architecture.position_limit(), 2048);
}

FinetuningData load_finetuning_data(const FinetuningSources& sources, const Model& model,
                                    const RunOptions& run, ThreadPool& threads) {
  if (sources.validation_share > 0 && !sources.validation.empty())
    fail_input("give --val-data or --val-split, not both.");
  model.check_length(sources.max_length, "--max-length");
  const int64_t max_length = sources.max_length > 0 ? sources.max_length : default_max_length(model);
  TrainingData data;
  const auto load = [&](const std::vector<Path>& paths) {
    Dataset dataset = load_dataset(paths, sources.reading.keys, model.required_text(), max_length, threads);
    for (size_t index = 0; index < dataset.examples.size(); ++index) {
      const Example example = dataset.examples[index];
      model.check_ids(example.ids, dataset.place_of(index) + ": this row");
      data.longest = std::max(data.longest, rows_needed(example));
    }
    return dataset;
  };
  Dataset dataset = load(sources.data);
  const auto examples = std::make_shared<ExampleStore>(std::move(dataset.examples));
  if (!sources.validation.empty()) data.validation = load(sources.validation).examples.take_all();
  if (sources.validation_share > 0)
    data.validation = hold_out(*examples, sources.validation_share, run.train.seed);
  data.size = std::ssize(*examples);
  data.identity = identity_of(*examples);
  data.is_uneven = true;
  data.at = [examples](const SampleIndex& index) { return examples->at(index.example); };

  std::string summary;
  if (run.dry_run) {
    summary = fmt::format("The example on line {}, with trained tokens in ⟦ ⟧:\n\n{}\n\n", examples->line(0),
                          marked_text(examples->at(0), *model.text.tokenizer));
  }
  summary += fmt::format("data: {} rows; {}; {} cut at {} tokens, {} dropped\n", dataset.kind,
                         counts_of(*examples), dataset.truncated, max_length, dataset.dropped_lines.size());
  if (!data.validation.empty()) summary += fmt::format("validation: {}\n", counts_of(data.validation));
  return {examples, std::move(data), std::move(summary)};
}

}  // namespace lathe
