#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "train/rl/rollouts.h"

namespace lathe {

struct RewardedSample {
  Prompt prompt;
  Rollout answer;
  std::map<std::string, std::string> notes = {};  // a reward may add to them, for samples.jsonl
};

// One rank's samples of a step or a validation, group by group. It owns all that it holds, so a reward that
// was given up on can keep it.
struct RewardBatch {
  int64_t steps_done = 0, steps = 0;
  bool is_validation = false;
  double timeout = 0;  // seconds; 0 is no limit
  std::vector<RewardedSample> samples = {};
  std::map<std::string, double> metrics = {};  // a reward may add to them, for metrics.jsonl
};

// One for each sample. A reward that does not apply to a sample gives nothing for it.
using Scores = std::vector<std::optional<double>>;

// Throws once the reward's time is up, or the run is told to stop.
using Deadline = std::function<void()>;

struct Reward {
  std::string name;  // in the logs
  // One that may take long calls `deadline` while it waits.
  std::function<Scores(RewardBatch& batch, const Deadline& deadline)> score;
  double weight = 1;
  std::string identity = {};  // what a resumed run must keep; default: the name
};

// `spelling` is what --reward takes. It is checked against the prompts, which may lack answers.
Reward built_in_reward(const std::string& spelling, const PromptSet& prompts, int64_t max_new_tokens);

// Runs `command` in the shell once for each batch: a line of JSON in for each sample, and a number or null
// out.
Reward command_reward(const std::string& command);

// Calls `function` on a thread of its own, which is left behind if the deadline passes.
Reward threaded_reward(std::string name, std::function<Scores(RewardBatch&)> function);

}  // namespace lathe
