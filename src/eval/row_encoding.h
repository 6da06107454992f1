#pragma once

#include <optional>
#include <string>
#include <vector>

#include "eval/multiple_choice.h"
#include "eval/task.h"

// From one row of a file to the ids that a model is given. Errors leave the file and the line to the caller.
namespace lathe {

struct ParsedRow {
  TaskRow row;
  AnswerReadings readings;  // if it has choices of its own
  std::string spelling;     // otherwise its answer as it is trained, with any white space around it
  int64_t answer_tokens = 0;
};

// Choices continue the prompt as in lm-evaluation-harness: with no end token, and in plain text after a
// space. Empty for a row that is marked as bad.
std::optional<ParsedRow> parse_choice_row(const Json& json, const ChoiceShape& shape, bool letters,
                                          const TextFormat& format);

// Empty for a row that training would leave out, such as one whose answer is marked as bad.
std::optional<ParsedRow> parse_question(const Json& json, const RowShape& shape, const MetricOptions& options,
                                        const TextFormat& format);

// A label as training lays it out, so with the end of the turn. Otherwise "card" would always beat
// "card_lost".
std::vector<TokenId> label_ids(const std::string& label, const TextFormat& format);

}  // namespace lathe
