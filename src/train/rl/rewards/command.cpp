#include <sstream>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/json_numbers.h"
#include "core/os/subprocess.h"
#include "text/utf8.h"
#include "train/rl/rewards/reward.h"

namespace lathe {
namespace {

// Enough to show a line that is no number, and a bound on a command that prints without end.
constexpr size_t kOutputBytesPerSample = 4096, kShownBytes = 200;

std::string command_input(const RewardBatch& batch) {
  std::string lines;
  for (const RewardedSample& sample : batch.samples) {
    Json row = parse_json_keeping_digits(sample.prompt.row, sample.prompt.place);
    if (sample.prompt.answer && !row.contains("answer")) row["answer"] = *sample.prompt.answer;
    row["completion"] = sample.answer.text;
    row["completion_ids"] = sample.answer.ids;
    row["finish_reason"] = sample.answer.is_truncated ? "length" : "stop";
    lines += to_line(row) + "\n";
  }
  return lines;
}

// NaN and infinities are read here, and refused with those of other rewards.
Scores scores_in(const std::string& output) {
  Scores scores;
  std::istringstream lines(output);
  for (std::string line; std::getline(lines, line);) {
    const std::string_view word = trimmed(line);
    if (word.empty()) continue;
    scores.push_back(parse_number<double>(word));
    if (!scores.back() && word != "null" && word != "None") {
      fail(
          "it printed \"{}\" for sample {}. Print a number or null on each line, and anything else to stderr",
          repair_utf8(word.substr(0, kShownBytes)), scores.size());
    }
  }
  return scores;
}

}  // namespace

// A new process for each batch sees the end of its input, so it need not flush its output line by line.
Reward command_reward(const std::string& command) {
  const auto score = [command](RewardBatch& batch, const Deadline& deadline) {
    return scores_in(
        run_in_shell(command, command_input(batch), kOutputBytesPerSample * batch.samples.size(), deadline));
  };
  return {"command", score};
}

}  // namespace lathe
