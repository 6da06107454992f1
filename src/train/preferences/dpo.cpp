#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "train/preferences/answer_scores.h"
#include "train/preferences/objectives.h"

namespace lathe {
namespace {

class DpoObjective final : public Objective {
 public:
  DpoObjective(const DpoLossOptions& options, std::vector<double> reference, Ranks& ranks)
      : options_(options), scores_(std::move(reference)), ranks_(ranks) {}

  void weigh(std::span<const ScoredExample> examples, int64_t /*pass*/) override {
    for (size_t i = 0; i < examples.size(); i += 2) {
      const PairLoss pair = dpo_loss(options_, scores_.record(examples[i]), scores_.record(examples[i + 1]));
      AnswerScores::apply_slope(examples[i], pair.chosen_slope);
      AnswerScores::apply_slope(examples[i + 1], pair.rejected_slope);
    }
  }

  Outcome finish() override {
    scores_.gather(ranks_);
    double loss = 0, right = 0;
    std::vector<bool> is_chosen(scores_.size());
    for (size_t i = 0; i < scores_.size(); i += 2) {
      loss += dpo_loss(options_, scores_[i], scores_[i + 1]).loss;
      right += scores_[i].log_ratio > scores_[i + 1].log_ratio;
      is_chosen[i] = true;
    }
    const double pairs = static_cast<double>(scores_.size()) / 2;
    return preference_outcome(loss / pairs, right / pairs, options_.beta, scores_, is_chosen);
  }

 private:
  DpoLossOptions options_;
  AnswerScores scores_;
  Ranks& ranks_;
};

StepBatch batch_of_pairs(std::vector<Example> examples) {
  StepBatch batch = batch_of_answers(std::move(examples), 2);
  batch.keeps_groups_whole = true;
  batch.divisor = static_cast<double>(batch.size) / 2;
  return batch;
}

// The reference scores each pair once.
class DpoRun {
 public:
  DpoRun(const RunContext& run, const ExampleStore& examples, const std::vector<Example>& validation,
         const DpoLossOptions& options)
      : run_(run),
        examples_(examples),
        validation_(validation),
        options_(options),
        pairs_(examples.size() / 2) {
    const Schedule& schedule = run.schedule;
    for (int64_t step = 1; step <= schedule.steps() && schedule.first_sample(step) < std::ssize(pairs_);
         ++step) {
      for (const SampleIndex& row : first_seen_in(step)) pairs_[row.example].first_step = step;
    }
  }

  StepBatch batch_for(int64_t step) {
    const std::vector<SampleIndex> rows = run_.schedule.examples_of(step);
    std::vector<double> reference;
    for (const SampleIndex& row : rows) {
      const PairEntry& pair = pairs_[row.example];
      if (!pair.reference) score_reference(pair.first_step);
      for (const double log_prob : pair.reference.value()) reference.push_back(log_prob);
    }
    return with_objective(batch_of(rows), std::move(reference));
  }

  std::optional<Outcome> validate() {
    const StepBatch batch = batch_of_pairs(validation_);
    if (validation_reference_.empty())
      validation_reference_ = answer_log_probs(run_, batch, Weights::reference);
    return run_.trainer.evaluate(with_objective(batch, validation_reference_), run_.stop);
  }

 private:
  struct PairEntry {
    int64_t first_step = 0;
    std::optional<std::array<double, 2>> reference;
  };

  std::vector<SampleIndex> first_seen_in(int64_t step) const {
    std::vector<SampleIndex> rows = run_.schedule.examples_of(step);
    std::erase_if(rows, [](const SampleIndex& row) { return row.epoch > 0; });
    return rows;
  }

  // A score may round differently in another batch. So a resumed run scores a pair together with those of the
  // step that first had it, and gets the same bits.
  void score_reference(int64_t step) {
    const std::vector<SampleIndex> rows = first_seen_in(step);
    const std::vector<double> sums = answer_log_probs(run_, batch_of(rows), Weights::reference);
    for (size_t i = 0; i < rows.size(); ++i)
      pairs_[rows[i].example].reference = std::array{sums[2 * i], sums[2 * i + 1]};
  }

  StepBatch batch_of(const std::vector<SampleIndex>& rows) const {
    std::vector<Example> examples;
    for (const SampleIndex& row : rows) {
      for (const int64_t side : {0, 1}) examples.push_back(examples_[2 * row.example + side]);
    }
    return batch_of_pairs(std::move(examples));
  }

  StepBatch with_objective(StepBatch batch, std::vector<double> reference) const {
    batch.objective =
        std::make_shared<DpoObjective>(options_, std::move(reference), run_.session.device().mesh.data());
    return batch;
  }

  const RunContext& run_;
  const ExampleStore& examples_;
  const std::vector<Example>& validation_;
  DpoLossOptions options_;
  std::vector<PairEntry> pairs_;
  std::vector<double> validation_reference_;
};

template <class Examples>
int64_t longest_pair(const Examples& examples, bool shares_prompts) {
  int64_t longest = 0;
  for (size_t i = 0; i < examples.size(); i += 2)
    longest = std::max(longest, rows_needed(std::array{examples[i], examples[i + 1]}, shares_prompts));
  return longest;
}

}  // namespace

void use_dpo(TrainingData& data, const std::shared_ptr<const ExampleStore>& examples,
             const DpoLossOptions& options, bool can_share_prompts) {
  const auto validation = std::make_shared<const std::vector<Example>>(std::exchange(data.validation, {}));
  data.size = std::ssize(*examples) / 2;
  ObjectiveSetup& setup = data.objective.emplace(ObjectiveSetup());
  setup.needs = {.examples_per_row = 2,
                 .longest_group = std::max(longest_pair(*examples, can_share_prompts),
                                           longest_pair(*validation, can_share_prompts)),
                 .shares_prompts = can_share_prompts,
                 .weighs_tokens = true};
  setup.needs_reference = true;
  if (!validation->empty()) {
    setup.validation_identity =
        fmt::format("{} dpo {} {} {}", identity_of(*validation), static_cast<int>(options.kind), options.beta,
                    options.label_smoothing);
  }
  setup.start = [examples, validation, options](const RunContext& context) {
    const auto run = std::make_shared<DpoRun>(context, *examples, *validation, options);
    return RunningObjective{{[run](int64_t step) { return run->batch_for(step); }, /*on_policy=*/true},
                            [run](int64_t) { return unless_stopped([&] { return run->validate(); }); }};
  };
}

}  // namespace lathe
