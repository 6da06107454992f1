#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "data/preferences/preference_rows.h"
#include "train/preferences/answer_scores.h"
#include "train/preferences/objectives.h"

namespace lathe {
namespace {

class KtoObjective final : public Objective {
 public:
  KtoObjective(const KtoLossOptions& options, std::vector<double> reference, std::vector<bool> desirable,
               double kl, Ranks& ranks)
      : options_(options),
        scores_(std::move(reference)),
        desirable_(std::move(desirable)),
        kl_(kl),
        ranks_(ranks) {}

  void weigh(std::span<const ScoredExample> examples, int64_t /*pass*/) override {
    for (const ScoredExample& example : examples) {
      const double log_ratio = scores_.record(example).log_ratio;
      AnswerScores::apply_slope(example, kto_loss(options_, log_ratio, kl_, desirable_[example.index]).slope);
    }
  }

  Outcome finish() override {
    scores_.gather(ranks_);
    double loss = 0, right = 0;
    for (size_t i = 0; i < scores_.size(); ++i) {
      const double log_ratio = scores_[i].log_ratio;
      loss += kto_loss(options_, log_ratio, kl_, desirable_[i]).loss;
      right += desirable_[i] ? log_ratio > kl_ : log_ratio < kl_;
    }
    const auto answers = static_cast<double>(scores_.size());
    Outcome outcome = preference_outcome(loss / answers, right / answers, options_.beta, scores_, desirable_);
    if (options_.kind == KtoLoss::kto) outcome.metrics.emplace_back("kl", kl_);
    return outcome;
  }

 private:
  KtoLossOptions options_;
  AnswerScores scores_;
  std::vector<bool> desirable_;
  double kl_;
  Ranks& ranks_;
};

// Each prompt with the answer before it, and the first with the last. The other half of a pair is passed
// over, since it answers the same prompt.
std::vector<Example> mismatched(const std::vector<Example>& examples, int64_t max_length) {
  std::vector<Example> mixed;
  const size_t count = examples.size();
  for (size_t i = 0; i < count; ++i) {
    const Example &own = examples[i], &before = examples[(i + count - 1) % count];
    const Example& other = before.row == own.row && count > 2 ? examples[(i + count - 2) % count] : before;
    Example example{own.ids, own.trained};
    example.ids.resize(prompt_length(own));
    example.trained.resize(example.ids.size());
    for (size_t k = prompt_length(other); k < other.ids.size() && std::ssize(example.ids) < max_length; ++k) {
      example.ids.push_back(other.ids[k]);
      example.trained.push_back(other.trained[k]);
    }
    mixed.push_back(std::move(example));
  }
  return mixed;
}

class KtoRun {
 public:
  KtoRun(const RunContext& run, const KtoLossOptions& options, int64_t max_length)
      : run_(run), options_(options), max_length_(max_length) {}

  // `reference` keeps the reference's scores, which are computed if it is empty.
  StepBatch batch_of(std::vector<Example> examples, std::vector<double>& reference) const {
    const bool has_kl = options_.kind == KtoLoss::kto;
    const size_t count = examples.size(), stride = has_kl ? 2 : 1;
    const std::vector<Example> mixed = has_kl ? mismatched(examples, max_length_) : std::vector<Example>();
    if (reference.empty()) {
      std::vector<Example> all;
      for (size_t i = 0; i < count; ++i) {
        all.push_back(examples[i]);
        if (has_kl) all.push_back(mixed[i]);
      }
      reference =
          answer_log_probs(run_, batch_of_answers(std::move(all), has_kl ? 2 : 1), Weights::reference);
    }
    // The estimate is of the whole batch, and every rank adds it up in the same order.
    double kl = 0;
    if (has_kl) {
      const std::vector<double> policy = answer_log_probs(run_, batch_of_examples(mixed), Weights::policy);
      for (size_t i = 0; i < count; ++i) kl += policy[i] - reference[2 * i + 1];
      kl = std::max(kl / static_cast<double>(count), 0.0);
    }
    std::vector<double> own(count);
    std::vector<bool> desirable(count);
    for (size_t i = 0; i < count; ++i) {
      own[i] = reference[stride * i];
      desirable[i] = is_preferred(examples[i]);
    }
    StepBatch batch = batch_of_answers(std::move(examples));
    batch.divisor = static_cast<double>(count);
    batch.objective = std::make_shared<KtoObjective>(options_, std::move(own), std::move(desirable), kl,
                                                     run_.session.device().mesh.data());
    return batch;
  }

 private:
  const RunContext& run_;
  KtoLossOptions options_;
  int64_t max_length_;
};

// The rows of the longest prompt with the longest answer.
int64_t longest_mismatch(const ExampleStore& examples, const std::vector<Example>& validation) {
  size_t prompt = 0, answer = 0;
  const auto look_at = [&](const Example& example) {
    prompt = std::max(prompt, prompt_length(example));
    answer = std::max(answer, example.ids.size() - prompt_length(example));
  };
  for (const Example& example : examples) look_at(example);
  for (const Example& example : validation) look_at(example);
  return static_cast<int64_t>(prompt + answer) - 1;
}

}  // namespace

void use_kto(TrainingData& data, const std::shared_ptr<const ExampleStore>& examples,
             const KtoLossOptions& options, int64_t max_length) {
  const auto validation = std::make_shared<const std::vector<Example>>(std::exchange(data.validation, {}));
  const bool has_kl = options.kind == KtoLoss::kto;
  if (has_kl) data.longest = std::min(longest_mismatch(*examples, *validation), max_length - 1);
  ObjectiveSetup& setup = data.objective.emplace(ObjectiveSetup());
  setup.needs = {.examples_per_row = has_kl ? 2 : 1,
                 .shares_prompts = has_kl,
                 .weighs_tokens = true,
                 .trains_groups = false};
  setup.needs_reference = true;
  if (!validation->empty()) {
    setup.validation_identity =
        fmt::format("{} kto {} {} {} {}", identity_of(*validation), has_kl, options.beta,
                    options.desirable_weight, options.undesirable_weight);
  }
  setup.start = [=](const RunContext& context) {
    const KtoRun run(context, options, max_length);
    const auto batch_for = [run, examples, &context](int64_t step) {
      std::vector<Example> rows;
      for (const SampleIndex& row : context.schedule.examples_of(step))
        rows.push_back(examples->at(row.example));
      std::vector<double> reference;
      return run.batch_of(std::move(rows), reference);
    };
    const auto validate = [run, validation, &context,
                           reference = std::make_shared<std::vector<double>>()](int64_t) {
      return unless_stopped(
          [&] { return context.trainer.evaluate(run.batch_of(*validation, *reference), context.stop); });
    };
    return RunningObjective{{batch_for, /*on_policy=*/true}, validate};
  };
}

}  // namespace lathe
