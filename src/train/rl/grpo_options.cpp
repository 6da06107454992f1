#include "train/rl/grpo_options.h"

#include "train/jobs/fields.h"

namespace lathe {
namespace {

void add_grpo_loss_fields(Fields& f, GrpoOptions& o) {
  const auto earlier = f.end() - f.begin();
  f.group("Loss");
  f.choice("--loss", o.loss,
           {{"dapo", GrpoLoss::dapo}, {"grpo", GrpoLoss::grpo}, {"dr_grpo", GrpoLoss::dr_grpo}},
           "Divide by the step's tokens, by each answer's, or by the most allowed (default: dapo)");
  f.add("--beta", o.policy.beta, {0, 1e6},
        "Weight of the KL divergence from the starting model (default: 0)");
  f.choice("--scale-rewards", o.scaling,
           {{"group", RewardScaling::group}, {"batch", RewardScaling::batch}, {"none", RewardScaling::none}},
           "Divide advantages by the rewards' standard deviation there (default: group)");
  f.add("--mask-truncated-completions", o.masks_truncated,
        "Do not train answers that reach --max-new-tokens");
  f.add("--num-iterations", o.iterations, {1, 1024}, "Optimizer updates that a step makes on its samples");
  f.add("--epsilon", o.policy.epsilon, kShare, "Clip probability ratios this far from 1");
  f.add("--epsilon-high", o.policy.epsilon_high, {0, 1e6}, "Or this far above 1 (default: --epsilon)");
  f.add("--delta", o.policy.delta, {1, 1e6}, "Also cap the ratios of answers with a negative advantage");
  f.choice("--importance-sampling-level", o.policy.ratio_by_sequence,
           Fields::Choices<bool>{{"token", false}, {"sequence", true}},
           "A ratio for each token, or one for each answer as in GSPO (default: token)");
  for (auto field = f.begin() + earlier; field != f.end(); ++field) field->resume(Resume::must_match);
}

void add_own_grpo_fields(Fields& f, GrpoOptions& o) {
  add_reward_fields(f, o.rewards);
  add_rollout_fields(f, o.rollouts);
  add_grpo_loss_fields(f, o);
}

}  // namespace

void add_grpo_fields(Fields& f, GrpoOptions& o) {
  add_finetune_fields(f, o.tuning, kPostTrainingRates);
  fit_fields_to_prompts(f);
  add_own_grpo_fields(f, o);
}

Settings grpo_settings(GrpoOptions options) {
  Fields fields;
  add_own_grpo_fields(fields, options);
  return fields.settings();
}

}  // namespace lathe
