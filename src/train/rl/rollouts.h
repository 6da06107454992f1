#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "generate/generator.h"
#include "train/objectives/setup.h"
#include "train/rl/prompt_set.h"

// Answers that a run samples from the weights that it trains.
namespace lathe {

struct RolloutOptions {
  int64_t samples = 8;             // for each prompt
  int64_t validation_samples = 0;  // default: `samples`
  int64_t at_once = 0;             // on each rank; default: a step's, as far as memory allows
  // The gradient is that of the model's own distribution, so no filter of generation_config.json applies.
  Sampling sampling{.max_new_tokens = 512,
                    .temperature = 1,
                    .top_p = 1,
                    .min_p = 0,
                    .repetition_penalty = 1,
                    .top_k = 0,
                    .log_probs = LogProbKind::tempered};
  DraftOptions draft;
};

// The seed is the run's, so there is no field for it.
void add_rollout_fields(Fields& fields, RolloutOptions& options);

struct Rollout {
  std::vector<TokenId> ids;      // a stop token included
  std::vector<float> log_probs;  // at the temperature
  std::string text;
  bool is_truncated = false;
};

struct RolloutGroup {
  const Prompt* prompt = nullptr;
  std::vector<Rollout> samples;

  // The prompt and one sample, whose tokens are trained.
  Example example(int64_t sample) const;
};

// The mean length and the share that was cut, under TRL's names.
Outcome report_lengths(const std::vector<RolloutGroup>& groups);

// The rank that samples or rewards the answers to a batch's prompt.
inline int rank_of_group(int64_t index, const Ranks& ranks) { return static_cast<int>(index % ranks.size()); }

// The sizes of the decoding program and its KV cache, fixed before anything is allocated.
class RolloutPlan {
 public:
  // `model` must stay, and may still gain its weights and adapter.
  RolloutPlan(const Model& model, const DeviceContext& device, const RolloutOptions& options,
              const RunOptions& run, int64_t longest_prompt);

  // The rows of a prompt with its answer.
  int64_t longest() const { return longest_; }
  // A PlanBeside.
  SideProgram operator()(const CompileOptions& training, const Backend& backend) const;

 private:
  friend class Rollouts;

  DecodePlan decoding(const CompileOptions& training) const;
  DecodePlan sized(DecodePlan plan, int64_t cache_budget) const;

  const Model* model_;
  const DeviceContext* device_;
  RolloutOptions options_;
  int64_t longest_, sequences_, pages_;
};

// Every rank makes the same calls. Each replica samples its own prompts into its own cache, and all get all
// the groups. A sample depends on the seed and on its prompt's number in the run, and not on the number of
// ranks.
class Rollouts {
 public:
  // `prompts` must stay.
  Rollouts(const RunContext& context, const RolloutPlan& plan, const PromptSet& prompts);

  // These give nothing if they were told to stop.
  std::optional<std::vector<RolloutGroup>> sample(std::span<const SampleIndex> rows, const StopSignal& stop);
  // With the same random numbers each time, so that two validations differ by the weights alone.
  std::optional<std::vector<RolloutGroup>> sample_held_out(const StopSignal& stop);

 private:
  struct Task {
    const Prompt* prompt;
    int64_t key;
  };

  std::optional<std::vector<RolloutGroup>> run(const std::vector<Task>& tasks, int64_t samples,
                                               const StopSignal& stop);
  bool samples_group(int64_t index) const;
  bool decode(const int64_t& unfinished, const StopSignal& stop);
  void gather(std::vector<RolloutGroup>& groups);

  Session& session_;
  Ranks& ranks_;
  const PromptSet& prompts_;
  const RolloutOptions options_;
  const bool starts_text_;
  Generator generator_;
};

}  // namespace lathe
