#include "lathe/post_training.h"

#include "api/job.h"
#include "api/options.h"

namespace lathe::api {
namespace {

lathe::Reward engine_reward(const Reward& reward) {
  if (!reward.score) fail_input("the reward \"{}\" has no function. Set its score.", reward.name);
  const auto score = [function = reward.score](lathe::RewardBatch& given) {
    RewardBatch batch{{}, given.steps_done, given.steps, given.is_validation, given.timeout};
    for (const auto& [prompt, answer, notes] : given.samples) {
      batch.samples.push_back({prompt.row, prompt.answer.value_or(""), prompt.ids, answer.text, answer.ids,
                               answer.is_truncated ? "length" : "stop", notes});
    }
    Scores scores = function(batch);
    if (batch.samples.size() != given.samples.size()) fail("it added or removed samples");
    for (size_t i = 0; i < batch.samples.size(); ++i)
      given.samples[i].notes = std::move(batch.samples[i].notes);
    for (const auto& [name, value] : batch.metrics) given.metrics[name] = value;
    return scores;
  };
  lathe::Reward wrapped = threaded_reward(reward.name.empty() ? "function" : reward.name, score);
  if (reward.on_calling_thread)
    wrapped.score = [score](lathe::RewardBatch& batch, const Deadline&) { return score(batch); };
  wrapped.weight = in_range("a reward's weight", reward.weight, -1e6, 1e6);
  return wrapped;
}

}  // namespace

Finetuned dpo(const std::string& model, const Finetuning& run, const Training& training,
              const Hardware& hardware, const Poll& poll) {
  OptionTable table(OptionsOf::dpo);
  RunOptions& options = set_job_options(table, model, training, run).run;
  return run_job(
      options, [&](DeviceContext& device) { return lathe::dpo(device, table.dpo); }, hardware, poll);
}

Finetuned kto(const std::string& model, const Finetuning& run, const Training& training,
              const Hardware& hardware, const Poll& poll) {
  OptionTable table(OptionsOf::kto);
  RunOptions& options = set_job_options(table, model, training, run).run;
  return run_job(
      options, [&](DeviceContext& device) { return lathe::kto(device, table.kto); }, hardware, poll);
}

Finetuned distill(const std::string& model, const Finetuning& run, const Training& training,
                  const Hardware& hardware, const Poll& poll) {
  OptionTable table(OptionsOf::distill);
  RunOptions& options = set_job_options(table, model, training, run).run;
  return run_job(
      options, [&](DeviceContext& device) { return lathe::distill(device, table.distill); }, hardware, poll);
}

Finetuned grpo(const std::string& model, const Finetuning& run, const std::vector<Reward>& rewards,
               const Training& training, const Hardware& hardware, const Poll& poll) {
  OptionTable table(OptionsOf::grpo);
  RunOptions& options = set_job_options(table, model, training, run).run;
  for (const Reward& reward : rewards) table.grpo.rewards.functions.push_back(engine_reward(reward));
  return run_job(
      options, [&](DeviceContext& device) { return lathe::grpo(device, table.grpo); }, hardware, poll);
}

}  // namespace lathe::api
