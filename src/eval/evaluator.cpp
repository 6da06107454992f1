#include "eval/evaluator.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/json.h"
#include "data/examples/packing.h"
#include "eval/choice_scorer.h"
#include "eval/matchers.h"
#include "generate/generator.h"
#include "ops/nn/attention.h"
#include "text/utf8.h"

namespace lathe {
namespace {

// Rows of logits for each row at a time. A choice needs one for each of its tokens.
constexpr int64_t kLogitsPerRow = 4;

// The first of the most likely choices. With `by_character`, it is lm-evaluation-harness's acc_norm.
size_t best_choice(const std::vector<Choice>& choices, std::vector<double> log_probs, bool by_character) {
  for (size_t i = 0; by_character && i < choices.size(); ++i) {
    const std::string& text = choices[i].text;
    log_probs[i] /=
        static_cast<double>(text.size() - std::count_if(text.begin(), text.end(), is_continuation_byte));
  }
  return std::max_element(log_probs.begin(), log_probs.end()) - log_probs.begin();
}

class TaskRun {
 public:
  TaskRun(Session& session, const Model& model, const Task& task, const TaskCallbacks& callbacks)
      : session_(session),
        model_(model),
        task_(task),
        callbacks_(callbacks),
        ranks_(*session.device().ranks),
        reports_(session.device().mesh.tensor().rank() == 0),
        results_(task.rows.size()) {
    const Ranks& replicas = session.device().mesh.data();
    for (size_t row = replicas.rank(); row < task.rows.size(); row += replicas.size()) mine_.push_back(row);
  }

  // These return false if they were told to stop.
  bool sum_losses(Program program) {
    std::vector<std::pair<size_t, const Example*>> examples;  // with their rows
    std::vector<int64_t> lengths, left(task_.rows.size());
    for (const size_t row : mine_) {
      for (const Example& example : task_.rows[row].examples) {
        examples.emplace_back(row, &example);
        lengths.push_back(rows_needed(example));
        ++left[row];
      }
    }
    const RowCounts capacity = program.options.capacity;
    const std::shared_ptr<Executor> executor = session_.bind(std::move(program));
    const std::vector<std::vector<int64_t>> groups = pack(lengths, capacity.tokens, capacity.sequences);
    auto group = groups.begin();
    const auto step = [&] {
      Batch batch;
      for (const int64_t member : *group) batch.add(*examples[member].second, 0);
      executor->run(batch);
      const std::vector<float> losses = executor->read_output();
      auto loss = losses.begin();
      for (const int64_t member : *group++) {
        const auto& [row, example] = examples[member];
        RowResult& result = results_[row];
        for (int64_t i = trained_tokens(*example); i > 0; --i) result.loss += *loss++;
        result.tokens += static_cast<double>(trained_tokens(*example));
        if (!std::isfinite(result.loss))
          fail("the model gave logits that are not numbers. Check its weights, or try --dtype f32.");
        done_ += --left[row] == 0;
      }
    };
    return repeat(step, [&] { executor->run({}); });
  }

  bool generate(DecodePlan plan) {
    Generator generator(session_, model_, std::move(plan));
    for (const size_t row : reported_rows()) {
      const auto judge = [this, row](const Sample& sample, std::string_view) {
        if (sample.finish == Finish::running) return;
        const auto matches = task_.metric == Metric::exact ? matches_exactly : matches_number;
        results_[row] = {.prediction = sample.text,
                         .is_correct = matches(sample.text, task_.rows[row].answer),
                         .is_cut = sample.finish == Finish::length};
        ++done_;
      };
      generator.submit({.prompt = task_.rows[row].prompt,
                        .sampling = task_.sampling,
                        .starts_text = model_.text.chat.has_value(),
                        .on_token = judge});
    }
    const auto idle = [&] {
      generator.submit({.prompt = {0}, .sampling = {.max_new_tokens = 1}});
      generator.step();
    };
    return repeat([&] { generator.step(); }, idle, &generator.lockstep());
  }

  bool choose(DecodePlan plan) {
    ChoiceScorer scorer(session_, model_, std::move(plan));
    for (const size_t row : reported_rows()) {
      scorer.submit(task_.rows[row], [this, row](const std::vector<double>& log_probs) {
        const TaskRow& asked = task_.rows[row];
        const size_t best = best_choice(*asked.choices, log_probs, false);
        results_[row] = {
            .prediction = (*asked.choices)[best].text,
            .is_correct = best == asked.right_choice,
            .log_probs = log_probs,
            .is_correct_by_character = best_choice(*asked.choices, log_probs, true) == asked.right_choice};
        ++done_;
      });
    }
    const TaskRow nothing{.prompt = {0}, .choices = std::make_shared<const std::vector<Choice>>()};
    const auto idle = [&] {
      scorer.submit(nothing, [](const std::vector<double>&) {});
      scorer.step();
    };
    return repeat([&] { scorer.step(); }, idle, &scorer.lockstep());
  }

  std::vector<RowResult> gather() {
    if (ranks_.size() == 1) return std::move(results_);
    Json own = Json::array();
    for (const size_t row : reported_rows()) {
      const RowResult& r = results_[row];
      own.push_back({row, r.loss, r.tokens, r.prediction, r.is_correct, r.is_cut, r.log_probs,
                     r.is_correct_by_character});
    }
    for (const std::string& theirs : ranks_.all_gather(to_line(own))) {
      for (const Json& r : parse_json(theirs, "another rank's results"))
        results_.at(r[0].get<size_t>()) = {r[1], r[2], r[3], r[4], r[5], r[6], r[7]};
    }
    return std::move(results_);
  }

 private:
  std::span<const size_t> reported_rows() const {
    return std::span(mine_).first(reports_ ? mine_.size() : 0);
  }

  // `step` and `idle` each run the model once. Under ZeRO-3 a run gathers weights from all ranks, so one that
  // has finished its rows keeps pace with the others. With `lockstep`, only the first tensor rank calls them.
  bool repeat(const std::function<void()>& step, const std::function<void()>& idle,
              Lockstep* lockstep = nullptr) {
    const Sharding& sharding = session_.store().sharding();
    for (;;) {
      const auto done = static_cast<int64_t>(ranks_.sum(reports_ ? static_cast<double>(done_) : 0));
      if (callbacks_.progress) callbacks_.progress(done);
      if (done == std::ssize(task_.rows)) return true;
      if (callbacks_.stop && callbacks_.stop()) return false;
      const auto advance = [&] {
        if (done_ < std::ssize(mine_)) {
          step();
        } else if (sharding.stage == 3) {
          idle();
        }
      };
      lockstep ? lockstep->on_first_rank(advance) : advance();
    }
  }

  Session& session_;
  const Model& model_;
  const Task& task_;
  const TaskCallbacks& callbacks_;
  Ranks& ranks_;
  const bool reports_;        // the first tensor rank speaks for its replica
  std::vector<size_t> mine_;  // of this replica
  std::vector<RowResult> results_;
  int64_t done_ = 0;  // of mine
};

}  // namespace

TaskPlan plan_task(const Task& task, const Graph& graph, CompileOptions like, const Backend& backend,
                   int64_t batch) {
  const int64_t rows = std::min(batch, std::ssize(task.rows)),
                pages_each = ceil_div(task.longest, kPageTokens);
  like.limits = {task.longest};
  if (task.metric == Metric::loss) {
    const int64_t tokens = std::max(like.capacity.tokens, task.longest);
    like.purpose = Purpose::score;
    like.capacity = {tokens, ceil_div(tokens, 16), tokens};
    return {compile(graph, like, backend)};
  }
  const int64_t sequences = task.metric == Metric::choice ? kLogitsPerRow * batch : rows;
  like.purpose = Purpose::decode;
  like.capacity = {std::max(like.capacity.tokens, sequences), sequences, sequences, sequences * pages_each};
  TaskPlan plan{compile(graph, like, backend), {pages_each, 1}, {rows * pages_each, rows}};
  if (task.metric != Metric::choice) return plan;
  int64_t choice_pages = 0, all_choices = 0;
  for (const TaskRow& row : task.rows) {
    for (const Choice& choice : *row.choices)
      choice_pages = std::max(choice_pages, pages_of_choice(std::ssize(choice.ids)));
    all_choices += std::ssize(*row.choices);
  }
  plan.least = {pages_each + choice_pages, 2};
  // The prompts of one run, and the choices of another. Those have two tokens or more.
  plan.most = {
      plan.least.pages + 2 * like.capacity.tokens / kPageTokens + std::min(sequences / 2, all_choices),
      std::max<int64_t>(rows, 2)};
  return plan;
}

std::optional<std::vector<RowResult>> run_task(Session& session, const Model& model, const Task& task,
                                               Program program, const CacheCapacity& cache,
                                               const TaskCallbacks& callbacks) {
  TaskRun run(session, model, task, callbacks);
  DecodePlan plan{std::move(program), cache};
  const bool finished = task.metric == Metric::loss     ? run.sum_losses(std::move(plan.program))
                        : task.metric == Metric::choice ? run.choose(std::move(plan))
                                                        : run.generate(std::move(plan));
  return finished ? std::optional(run.gather()) : std::nullopt;
}

}  // namespace lathe
