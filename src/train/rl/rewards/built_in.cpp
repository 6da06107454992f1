#include <algorithm>
#include <cmath>

#include "chat/reasoning.h"
#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "core/random.h"
#include "eval/matchers.h"
#include "text/pattern.h"
#include "text/schema/validator.h"
#include "train/rl/rewards/reward.h"

namespace lathe {
namespace {

using ScoreOne = std::function<std::optional<double>(const RewardedSample& sample)>;

Reward reward_by_sample(const std::string& name, const std::string& identity, const ScoreOne& score_one) {
  const auto score = [score_one](RewardBatch& batch, const Deadline& deadline) {
    Scores scores;
    for (const RewardedSample& sample : batch.samples) {
      deadline();
      scores.push_back(score_one(sample));
    }
    return scores;
  };
  return {name, score, 1, identity};
}

// A table's cell may have an exponent or a decimal comma, and its last run of digits is then not its value.
std::optional<long double> reference_number(const Prompt& prompt) {
  static const Pattern kBare = Pattern::regex(R"(\A-?[0-9][0-9.,\p{Zs}]*\z)");
  static const Pattern kPlain = Pattern::regex(R"(\A-?[0-9]+(,[0-9]{3})*(\.[0-9]*)?\z)");
  if (!prompt.answer) return {};
  const std::string_view answer = trimmed(*prompt.answer);
  if (const auto whole = parse_number<long double>(answer); whole && std::isfinite(*whole)) return whole;
  if (kBare.find(answer) && !kPlain.find(answer))
    fail_input("{}: the answer \"{}\" is not one clear number. Write it like 1234.5.", prompt.place, answer);
  return final_number(answer);
}

// Rows without a reference get no reward from it, as in a mix of tasks.
Reward matching_reward(const std::string& name, const PromptSet& prompts) {
  const bool is_number = name == "number";
  const auto lacks_reference = [is_number](const Prompt& prompt) {
    return !prompt.answer || (is_number && !reference_number(prompt));
  };
  for (const std::vector<Prompt>* rows : {&prompts.training, &prompts.validation}) {
    const int64_t lacking = std::count_if(rows->begin(), rows->end(), lacks_reference);
    if (lacking == 0) continue;
    const std::string fault = fmt::format("{}: --reward {} needs an answer{}, and this row has none",
                                          std::find_if(rows->begin(), rows->end(), lacks_reference)->place,
                                          name, is_number ? " with a number" : "");
    if (lacking == std::ssize(*rows))
      fail_input("{}, nor has any other. Name its key with --completion-key.", fault);
    warn(fmt::format("{}. That reward skips {} such rows.", fault, lacking));
  }
  return reward_by_sample(name, name, [=](const RewardedSample& sample) -> std::optional<double> {
    if (lacks_reference(sample.prompt)) return {};
    if (is_number) return final_number(sample.answer.text) == reference_number(sample.prompt) ? 1 : 0;
    return matches_exactly(sample.answer.text, *sample.prompt.answer) ? 1 : 0;
  });
}

// DAPO's soft overlong punishment: it falls from 0 to -1 over the last `ramp` of the tokens allowed.
Reward length_reward(const std::string& spelling, int64_t ramp, int64_t max_new_tokens) {
  return reward_by_sample("length", spelling, [=](const RewardedSample& sample) {
    const int64_t over = std::max<int64_t>(std::ssize(sample.answer.ids) - (max_new_tokens - ramp), 0);
    return static_cast<double>(-over) / static_cast<double>(ramp);
  });
}

Reward regex_reward(const std::string& spelling, const std::string& expression) {
  Pattern::regex(expression);  // so that an error shows the expression as it was given
  // With ^ and $ at every line, any answer that held one good line would pass.
  const Pattern pattern = Pattern::regex("(?-m)" + expression);
  return reward_by_sample("regex", spelling, [pattern](const RewardedSample& sample) -> double {
    try {
      return pattern.find(sample.answer.text) ? 1 : 0;
    } catch (const InputError&) {
      fail("the expression backtracks too much on a sample for {}", sample.prompt.place);
    }
  });
}

Reward schema_reward(const std::string& file) {
  const Json schema = read_json_object(file);
  const SchemaValidator validator(schema, file);
  return reward_by_sample("schema", fmt::format("schema {:016x}", hash_text(to_line(schema))),
                          [validator](const RewardedSample& sample) -> double {
                            return validator.accepts(without_reasoning(sample.answer.text)) ? 1 : 0;
                          });
}

}  // namespace

Reward built_in_reward(const std::string& spelling, const PromptSet& prompts, int64_t max_new_tokens) {
  const size_t colon = spelling.find(':');
  const std::string kind = spelling.substr(0, colon);
  const std::string argument = colon == spelling.npos ? "" : spelling.substr(colon + 1);
  if (spelling == "exact" || spelling == "number") return matching_reward(kind, prompts);
  if (spelling == "length") return length_reward(spelling, max_new_tokens, max_new_tokens);
  if (kind == "length") {
    const int64_t ramp = parse_whole("--reward length:N", argument, {1, static_cast<double>(max_new_tokens)});
    return length_reward(spelling, ramp, max_new_tokens);
  }
  if (kind == "regex" && !argument.empty()) return regex_reward(spelling, argument);
  if (kind == "schema" && !argument.empty()) return schema_reward(argument);
  fail_input(
      "--reward {}: choose exact, number, length, length:N, regex:PATTERN or schema:FILE, or give a program "
      "with --reward-command.",
      spelling);
}

}  // namespace lathe
