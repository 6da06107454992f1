#include "train/jobs/grpo.h"

#include <fmt/ranges.h>

#include <memory>

#include "core/error.h"
#include "core/random.h"
#include "train/jobs/tuning_job.h"
#include "train/rl/grpo_steps.h"

namespace lathe {
namespace {

constexpr const char* kCommandSetting = "[--reward-command]";

std::string hash_of_commands(const RewardOptions& o) {
  return std::to_string(hash_text(fmt::format("{}", o.commands)));
}

void check_grpo_options(const GrpoOptions& o) {
  const Sampling& sampling = o.rollouts.sampling;
  if (o.rewards.functions.empty() && o.rewards.built_in.empty() && o.rewards.commands.empty())
    fail_input("name a reward with --reward or --reward-command.");
  if (o.rollouts.samples < 2)
    fail_input("-n is 1, but GRPO learns by comparing the samples of one prompt. Give 2 or more.");
  constexpr double kLowestTemperature = 1e-3;
  if (sampling.temperature < kLowestTemperature || sampling.top_k == 1) {
    fail_input("{} makes all the samples of a prompt the same, so there would be nothing to learn. Raise it.",
               sampling.top_k == 1 ? "--top-k 1" : fmt::format("--temperature {}", *sampling.temperature));
  }
}

ObjectiveSetup grpo_setup(const std::shared_ptr<const GrpoTask>& task) {
  const GrpoOptions& o = task->options;
  const auto start = [task](const RunContext& context) {
    const auto steps = std::make_shared<GrpoSteps>(*task, context);
    return RunningObjective{{[steps](int64_t step) { return steps->batch_for(step); }, /*on_policy=*/true},
                            [steps](int64_t step) { return steps->validate(step); }};
  };
  const std::string& held_out = task->prompts.validation_identity;
  return {.needs = {.examples_per_row = o.rollouts.samples,
                    .shares_prompts = true,
                    .weighs_tokens = true,
                    .temperature = *o.rollouts.sampling.temperature},
          .needs_reference = o.policy.beta != 0,
          .beside = task->plan,
          .validation_identity = held_out.empty()
                                     ? ""
                                     : fmt::format("{} {} {} {}", hash_of_commands(o.rewards), held_out,
                                                   o.rollouts.validation_samples, task->rewards.identity()),
          .start = start};
}

}  // namespace

RunResult grpo(DeviceContext& device, GrpoOptions options) {
  check_grpo_options(options);
  refuse_pipeline(device, "grpo", "sampling needs every layer");
  options.tuning.run.checkpoints.mendable = kCommandSetting;  // as after a reward has failed
  const auto load = [&](const Model& model, const FinetuneOptions& tuning) {
    options.tuning = tuning;
    const int64_t new_tokens = options.rollouts.sampling.max_new_tokens;
    PromptSet prompts = load_prompts(tuning.sources, model, tuning.run, device.threads);
    RewardSet rewards(options.rewards, prompts, new_tokens, tuning.run.should_stop);
    const RolloutPlan plan(model, device, options.rollouts, tuning.run, prompts.longest);
    const auto task =
        std::make_shared<const GrpoTask>(GrpoTask{options, std::move(prompts), std::move(rewards), plan});

    JobData job{.summary = task->prompts.summary, .settings = grpo_settings(options)};
    job.summary += fmt::format("rollouts: {} samples of up to {} tokens for each prompt\nreward: {}\n",
                               options.rollouts.samples, new_tokens, task->rewards.identity());
    job.settings.push_back({"the reward", task->rewards.identity()});
    job.settings.push_back({kCommandSetting, hash_of_commands(options.rewards)});
    job.data.size = std::ssize(task->prompts.training);
    job.data.longest = plan.longest();
    job.trains_on_samples = true;
    job.data.identity = task->prompts.identity;
    job.data.objective = grpo_setup(task);
    if (!task->prompts.validation.empty()) job.data.metric = ValidationMetric{.name = "reward"};
    return job;
  };
  return run_tuning_job(device, options.tuning, {load, post_training_rate});
}

}  // namespace lathe
