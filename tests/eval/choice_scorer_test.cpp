#include "eval/choice_scorer.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <numeric>

#include "eval/evaluator.h"
#include "support/hybrid_model.h"

namespace lathe {
namespace {

RC_GTEST_PROP(ChoiceScorer, EqualsOnePassWithEveryKindOfLayerInAnyCacheThatThePlanAllows, ()) {
  const auto between = [](int64_t least, int64_t most) {
    return *rc::gen::resize(100, rc::gen::inRange(least, most + 1));
  };
  Hybrid& setup = hybrid(between(0, 4));
  Task task{.metric = Metric::choice, .longest = 500};
  for (int row = 0; row < 5; ++row) {
    std::vector<Choice> choices(between(1, 3));
    for (Choice& choice : choices)
      choice.ids = random_ids(between(0, 1) ? between(1, 3) : between(1, 140), between(2, 9));
    task.rows.push_back({.prompt = random_ids(between(1, 360), between(0, 1)),
                         .choices = std::make_shared<const std::vector<Choice>>(std::move(choices))});
  }
  TaskPlan plan =
      plan_task(task, setup.model.graph(), {.capacity = {between(20, 300)}}, *setup.device.backend, 5);
  const CacheCapacity cache{between(plan.least.pages, 2 * plan.most.pages),
                            between(plan.least.sequences, plan.most.sequences)};
  const std::vector<RowResult> results =
      run_task(setup.session, setup.model, task, std::move(plan.program), cache, {}).value();

  for (size_t row = 0; row < task.rows.size(); ++row) {
    for (size_t i = 0; i < task.rows[row].choices->size(); ++i) {
      const std::vector<TokenId>& ids = (*task.rows[row].choices)[i].ids;
      std::vector<TokenId> tokens = task.rows[row].prompt;
      tokens.insert(tokens.end(), ids.begin(), ids.end());
      const std::vector<float> all = setup.log_probs(tokens);
      const double expected = std::accumulate(all.end() - std::ssize(ids), all.end(), 0.0);
      RC_ASSERT(std::abs(results[row].log_probs[i] - expected) < 1e-4 * static_cast<double>(ids.size()));
    }
  }
}

}  // namespace
}  // namespace lathe
