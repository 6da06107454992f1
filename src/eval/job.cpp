#include "eval/job.h"

#include <algorithm>

#include "checkpoints/model_fields.h"
#include "core/error.h"
#include "core/progress.h"
#include "data/examples/key_fields.h"
#include "data/readers/data_files.h"
#include "eval/results_file.h"
#include "generate/tensor_ranks.h"
#include "models/lengths.h"
#include "runtime/memory_plan.h"

namespace lathe {
namespace {

// A model to evaluate, and what it is asked.
struct Subject {
  const char* name;
  Model model;
  std::shared_ptr<const Task> task = nullptr;
  TaskPlan plan = {};
};

// A prompt style, or a trainer that saved the tokenizer again, makes another object of the same tokens.
bool have_same_tokens(const Tokenizer& a, const Tokenizer& b) {
  bool same = a.size() == b.size();
  for (TokenId id = 0; same && id < a.size(); ++id)
    same = a.token_bytes(id, false) == b.token_bytes(id, false);
  return same;
}

// The model, and then its base if they are compared. The last holds the weights of both.
std::vector<Subject> load_subjects(const EvalOptions& options) {
  if (options.model.adapter.empty() || !options.compares)
    return {{"model", load_with_adapter(options.model)}};
  AdaptedModel loaded = load_with_adapters(options.model, {options.model.adapter});
  Model& adapted = loaded.adapted.front();
  if (have_same_tokens(*adapted.required_text().tokenizer, *loaded.base.required_text().tokenizer)) {
    // The base gets the adapter's prompts, as it does at step 0 of training.
    loaded.base.text = adapted.text;
    loaded.base.stop_tokens = adapted.stop_tokens;
  } else if (options.metric.kind == Metric::loss) {
    warn("the adapter has a tokenizer of its own, so its loss cannot be compared with the base's.");
    return {{"model", load_with_adapter(options.model)}};
  }
  return {{"adapter", std::move(adapted)}, {"base", std::move(loaded.base)}};
}

Task task_for(const EvalOptions& options, const std::vector<Path>& files, const Model& model,
              ThreadPool& threads) {
  if (options.metric.kind != Metric::loss)
    return read_task(files, options.reading, options.metric, model, model.required_text(), threads);
  model.check_length(options.max_length, "--max-length");
  const int64_t max_length = options.max_length > 0 ? options.max_length : default_max_length(model);
  return loss_task(load_dataset(files, options.reading, model.required_text(), max_length, threads), model);
}

// The subjects run in turn, so one cache at a time has to fit.
CacheCapacity fitting_cache(const std::vector<Subject>& subjects, const DeviceContext& device) {
  const Backend& backend = *device.backend;
  std::vector<const Program*> programs;
  CacheCapacity least, most;
  const auto larger = [](const CacheCapacity& a, const CacheCapacity& b) {
    return CacheCapacity{std::max(a.pages, b.pages), std::max(a.sequences, b.sequences)};
  };
  for (const Subject& subject : subjects) {
    programs.push_back(&subject.plan.program);
    least = larger(least, subject.plan.least);
    most = larger(most, subject.plan.most);
  }
  MemoryPlan memory = plan_memory(programs, backend);
  const int64_t usable = usable_memory_of_rank(device);
  const CacheCapacity cache = fit_cache(*programs.front(), least, most, usable - memory.total());
  memory.kv_cache = CachePlan(*programs.front(), cache).bytes();
  require_fit(memory, backend, "Try a lower --batch or --max-new-tokens, shorter rows, or --quantize.",
              usable);
  return cache;
}

std::vector<RowResult> measure(Session& session, Subject& subject, const CacheCapacity& cache) {
  const Task& task = *subject.task;
  const int64_t rows = std::ssize(task.rows);
  Progress progress("eval", rows);
  const auto show = [&](int64_t done) {
    progress.update(done, fmt::format("{}: {}/{} rows", subject.name, done, rows));
  };
  std::vector<RowResult> results =
      run_task(session, subject.model, task, std::move(subject.plan.program), cache, {.progress = show})
          .value();
  const auto cut =
      std::count_if(results.begin(), results.end(), [](const RowResult& row) { return row.is_cut; });
  if (cut > 0 && task.may_cut_matches) {
    warn(fmt::format(
        "{} of the {}'s {} answers were cut at {} tokens. Raise --max-new-tokens, or end them with --stop.",
        cut, subject.name, rows, task.sampling.max_new_tokens));
  }
  return results;
}

}  // namespace

void add_eval_fields(Fields& f, EvalOptions& o) {
  const auto has_adapter = [&o] { return !o.model.adapter.empty(); };
  add_model_fields(f, o.model);
  f.add_negated("--no-base", o.compares, "Evaluate the adapter alone, and not its base too")
      .only_if(has_adapter, "without --adapter");
  f.add("--out", o.out, "Write each row with its result to this .jsonl or .csv file");
  f.add("--overwrite", o.overwrite, "Replace that file if it exists");
  f.add("--batch", o.batch, {1, 4096}, "Rows to run at a time, on each rank");
  f.group("Data");
  f.add("--data", o.data, "Files or folders of held-out rows, as finetune reads them");
  f.required();
  add_row_key_fields(f, o.reading.keys);
  add_encoding_field(f, o.reading.encoding);
  f.add("--weight-key", o.reading.keys.weight, "The key of a row's weight in training; 0 leaves the row out");
  f.add("--raw", o.raw, "Give prompts as plain text, without the chat template");
  f.add("--max-length", o.max_length, {2, kSize.most},
        "Truncate examples to this many tokens (default: 2048, or the model's positions if fewer)")
      .only_if([&o] { return o.metric.kind == Metric::loss; }, "without --metric loss");
  f.group("Metric");
  add_metric_fields(f, o.metric, "--",
                    "The loss, an exact answer, a final number, or the likeliest choice (default: loss)");
  f.add("--letters", o.metric.letters, "List a row's choices in its prompt as A, B..., and score the letters")
      .only_if([&o] { return o.metric.kind == Metric::choice; }, "without --metric choice");
}

Report evaluate(DeviceContext& device, const EvalOptions& options) {
  const bool writes = !options.out.empty() && device.ranks->rank() == 0;
  const std::vector<Path> files = data_files(options.data, DatasetSplit::test);
  if (writes) check_results_file(options.out, options.overwrite, files, options.reading);
  std::vector<Subject> subjects = load_subjects(options);
  const Subject& first = subjects.front();
  const CompileOptions like{.compute_dtype = device.compute_dtype,
                            .capacity = {device.backend->full_speed_tokens()},
                            .int8_cache = device.int8_cache};
  std::vector<const Model*> models;
  for (const Subject& subject : subjects) {
    subject.model.check_layout(RankLayout::of(device.mesh), Workload::sampling);
    models.push_back(&subject.model);
  }
  const std::vector<Graph> graphs = split_together(models, tensor_rank_of(device));
  auto graph = graphs.begin();
  for (Subject& subject : subjects) {
    if (options.raw) subject.model.text.chat.reset();
    const bool shares = first.task && first.model.text.tokenizer == subject.model.text.tokenizer;
    if (first.task && !shares) require_rereadable(files, "the base, whose tokenizer differs,");
    subject.task =
        shares ? first.task
               : std::make_shared<const Task>(task_for(options, files, subject.model, device.threads));
    subject.plan = plan_task(*subject.task, *graph++, like, *device.backend, options.batch);
  }
  note(fmt::format("data: {} rows; {}", format_count(std::ssize(first.task->rows)), first.task->summary));
  const CacheCapacity cache = fitting_cache(subjects, device);

  Session session = subjects.back().model.make_session(device, subjects.back().plan.program);
  const std::vector<RowResult> own = measure(session, subjects.front(), cache);
  const std::vector<RowResult> base =
      subjects.size() > 1 ? measure(session, subjects.back(), cache) : std::vector<RowResult>();
  if (writes) write_results_file(options.out, files, options.reading, *first.task, own, base);
  return report_of(options.metric.kind, own, base);
}

}  // namespace lathe
