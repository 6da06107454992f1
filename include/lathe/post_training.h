#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lathe/training.h"

// Preference tuning, reinforcement learning and distillation. Each function does what the command of its name
// does, takes that command's flags in `run.options`, and treats `poll` as finetune() does. The
// schedule is linear, unless `run.schedule` is changed or the option "schedule" names one.
namespace lathe::api {

Finetuned dpo(const std::string& model, const Finetuning& run, const Training& training = {},
              const Hardware& hardware = {}, const Poll& poll = {});

Finetuned kto(const std::string& model, const Finetuning& run, const Training& training = {},
              const Hardware& hardware = {}, const Poll& poll = {});

// The option "teacher" names the model that `model` learns from.
Finetuned distill(const std::string& model, const Finetuning& run, const Training& training = {},
                  const Hardware& hardware = {}, const Poll& poll = {});

struct Rollout {
  std::string row;        // of the data, as JSON; its "prompt" is a text or a list of messages
  std::string reference;  // the row's answer; empty if it has none
  Tokens prompt_ids;
  std::string text;
  Tokens ids;
  std::string finish_reason;                      // "stop" or "length"
  std::map<std::string, std::string> notes = {};  // a reward may add to them, for samples.jsonl
};

// The samples of a step or a validation. Those of one prompt are neighbours.
struct RewardBatch {
  std::vector<Rollout> samples;
  int64_t steps_done = 0, steps = 0;
  bool is_validation = false;
  double timeout = 0;                          // "reward-timeout", in seconds; 0 is no limit
  std::map<std::string, double> metrics = {};  // a reward may add to them, for metrics.jsonl
};

struct Reward {
  std::string name;  // in the logs
  // Gives a finite number for each sample, or nothing for one that it does not apply to. If it throws, the
  // run saves a checkpoint and throws Error.
  std::function<std::vector<std::optional<double>>(RewardBatch& batch)> score;
  double weight = 1;
  // Then it has to keep to the timeout by itself. Otherwise it runs on a thread of its own, which a run that
  // times out or is cancelled leaves behind, so it should own what it uses.
  bool on_calling_thread = false;
};

// `rewards` may be empty if the options "reward" or "reward-command" name some.
Finetuned grpo(const std::string& model, const Finetuning& run, const std::vector<Reward>& rewards,
               const Training& training = {}, const Hardware& hardware = {}, const Poll& poll = {});

}  // namespace lathe::api
