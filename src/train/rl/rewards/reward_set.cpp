#include "train/rl/rewards/reward_set.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "train/objectives/setup.h"

namespace lathe {
namespace {

// Squares of rewards must stay finite, and the log holds floats.
constexpr double kLargestReward = 1e30;

struct RewardInterrupted {};

Field::Custom reward_weights_variable(std::vector<double>& weights) {
  const auto set = [&weights](const std::vector<std::string>& words) {
    weights.clear();
    for (const std::string& word : words)
      weights.push_back(parse_real("--reward-weights", word, {-1e6, 1e6}));
  };
  const auto text = [&weights]() -> std::optional<std::string> {
    if (weights.empty()) return {};
    return fmt::format("{}", fmt::join(weights, " "));
  };
  return {set, text};
}

// While a rank runs its rewards, the others may have to wait for longer than they usually would.
class LongerRankTimeout {
 public:
  LongerRankTimeout(Ranks& ranks, double seconds) : ranks_(ranks), usual_(ranks.timeout()) {
    ranks.set_timeout(usual_ + seconds);
  }
  LongerRankTimeout(const LongerRankTimeout&) = delete;
  LongerRankTimeout& operator=(const LongerRankTimeout&) = delete;
  ~LongerRankTimeout() { ranks_.set_timeout(usual_); }

 private:
  Ranks& ranks_;
  double usual_;
};

void check_scores(const Scores& scores, const RewardBatch& batch, size_t samples) {
  if (scores.size() != samples || batch.samples.size() != samples)
    fail("it gave {} rewards for {} samples", scores.size(), samples);
  for (size_t i = 0; i < samples; ++i) {
    if (!scores[i] || std::abs(*scores[i]) <= kLargestReward) continue;
    fail("it gave {} for the answer {} to {}. To skip a sample, give null or None",
         std::isnan(*scores[i]) ? "NaN" : fmt::to_string(*scores[i]),
         to_line(Json(batch.samples[i].answer.text.substr(0, 200))), batch.samples[i].prompt.place);
  }
}

}  // namespace

void add_reward_fields(Fields& f, RewardOptions& o) {
  f.group("Rewards (their weighted sum counts)");
  f.add("--reward", o.built_in,
        "exact, number, length, length:N, regex:PATTERN or schema:FILE; may be repeated");
  f.add(
      "--reward-command", o.commands,
      "A shell command that reads a JSON line for each sample, and prints a number or null; may be repeated");
  f.add_list("--reward-weights", reward_weights_variable(o.weights), "X",
             "One for each reward, with the commands last (default: 1)");
  f.add("--reward-timeout", o.timeout, {0, 1e7}, "Seconds that a reward may take for a step; 0 is no limit")
      .resume(Resume::ranks_agree);
}

RewardSet::RewardSet(const RewardOptions& options, const PromptSet& prompts, int64_t max_new_tokens,
                     std::function<bool()> should_stop)
    : rewards_(options.functions), timeout_(options.timeout), should_stop_(std::move(should_stop)) {
  for (const std::string& spelling : options.built_in)
    rewards_.push_back(built_in_reward(spelling, prompts, max_new_tokens));
  for (const std::string& command : options.commands) rewards_.push_back(command_reward(command));
  if (!options.weights.empty() && options.weights.size() != rewards_.size()) {
    fail_input("--reward-weights has {} numbers, and there are {} rewards. Give one for each.",
               options.weights.size(), rewards_.size());
  }
  std::set<std::string> names;
  for (size_t i = 0; i < rewards_.size(); ++i) {
    Reward& reward = rewards_[i];
    if (!options.weights.empty()) reward.weight = options.weights[i];
    const std::string name = reward.name;
    for (int number = 2; !names.insert(reward.name).second; ++number)
      reward.name = fmt::format("{}_{}", name, number);
  }
}

std::string RewardSet::identity() const {
  std::vector<std::string> terms;
  terms.reserve(rewards_.size());
  for (const Reward& reward : rewards_)
    terms.push_back(
        fmt::format("{} x {}", reward.weight, reward.identity.empty() ? reward.name : reward.identity));
  return fmt::format("{}", fmt::join(terms, " + "));
}

std::optional<BatchRewards> RewardSet::score(const std::vector<RolloutGroup>& groups, RewardBatch batch,
                                             Ranks& ranks) const {
  for (int64_t index = 0; index < std::ssize(groups); ++index) {
    if (rank_of_group(index, ranks) != ranks.rank()) continue;
    for (const Rollout& sample : groups[index].samples)
      batch.samples.push_back({*groups[index].prompt, sample});
  }
  batch.timeout = timeout_;
  constexpr double kNoLimit = 1e7;
  const LongerRankTimeout patience(ranks, timeout_ > 0 ? timeout_ * std::ssize(rewards_) : kNoLimit);
  std::vector<Scores> scores;
  bool is_stopped = false;
  run_or_fail_together(ranks, [&] {
    try {
      for (size_t i = 0; i < rewards_.size() && !batch.samples.empty(); ++i)
        scores.push_back(call(rewards_[i], batch));
    } catch (const RewardInterrupted&) {
      is_stopped = true;
    }
  });
  if (ranks.any(is_stopped)) return {};
  return gather(groups, batch, scores, ranks);
}

Scores RewardSet::call(const Reward& reward, RewardBatch& batch) const {
  const Stopwatch clock;
  const auto check_for_stop = [&] {
    if (should_stop_ && should_stop_()) throw RewardInterrupted();
  };
  const Deadline deadline = [&] {
    check_for_stop();
    if (timeout_ > 0 && clock.seconds() > timeout_)
      fail("it gave no answer within {:g} s, which is the --reward-timeout", timeout_);
  };
  std::string fault;
  try {
    const size_t samples = batch.samples.size();
    Scores scores = reward.score(batch, deadline);
    check_scores(scores, batch, samples);
    return scores;
  } catch (const RewardInterrupted&) {
    throw;
  } catch (const std::exception& error) {
    fault = error.what();
  } catch (...) {
    fault = "it threw something that is no std::exception";
  }
  check_for_stop();  // a scheduler's signal may have reached the command too
  while (fault.ends_with('.')) fault.pop_back();
  fail("the reward \"{}\" failed in {}: {}. Mend it, and run the same command again.", reward.name,
       batch.is_validation ? fmt::format("the validation after step {}", batch.steps_done)
                           : fmt::format("step {}", batch.steps_done + 1),
       fault);
}

BatchRewards RewardSet::gather(const std::vector<RolloutGroup>& groups, const RewardBatch& batch,
                               const std::vector<Scores>& scores, Ranks& ranks) const {
  Json mine{{"samples", Json::array()}, {"metrics", Json::object()}};
  for (size_t i = 0; i < batch.samples.size(); ++i) {
    Json parts = Json::array();
    for (const Scores& of_reward : scores) parts.push_back(of_reward[i] ? Json(*of_reward[i]) : Json());
    Json notes = Json::object();
    for (const auto& [name, text] : batch.samples[i].notes) notes[name] = text;
    mine["samples"].push_back(Json{{"parts", parts}, {"notes", notes}});
  }
  for (const auto& [name, value] : batch.metrics) {
    if (std::isfinite(value)) mine["metrics"][name] = value;
  }

  BatchRewards all;
  std::vector<Json> by_rank;
  std::map<std::string, double> counts;
  for (const std::string& theirs : ranks.all_gather(to_line(mine))) {
    const Json& logged = by_rank.emplace_back(parse_json(theirs, "another rank's rewards"))["metrics"];
    for (const auto& [name, value] : logged.items())
      all.metrics[name] += (value.get<double>() - all.metrics[name]) / ++counts[name];
  }
  std::vector<size_t> taken(ranks.size());
  for (int64_t index = 0; index < std::ssize(groups); ++index) {
    const int rank = rank_of_group(index, ranks);
    for (SampleRewards& sample : all.groups.emplace_back(groups[index].samples.size())) {
      const Json& given = by_rank[rank]["samples"].at(taken[rank]++);
      for (const auto& [name, text] : given["notes"].items()) sample.notes[name] = text.get<std::string>();
      for (size_t i = 0; i < rewards_.size(); ++i) {
        const Json& part = given["parts"][i];
        sample.parts.push_back(part.is_null() ? std::nullopt : std::optional(part.get<double>()));
        if (!part.is_null())
          sample.total = sample.total.value_or(0) + rewards_[i].weight * part.get<double>();
      }
    }
  }
  return all;
}

}  // namespace lathe
