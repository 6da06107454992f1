#pragma once

#include <string>
#include <variant>
#include <vector>

#include "chat/conversation.h"
#include "data/examples/row_shapes.h"

namespace lathe {

// A request and its answer, both as text.
struct Pair {
  std::string system;
  std::string prompt;
  std::string input;  // what the prompt refers to: Alpaca's input, or a context
  std::string completion;
  bool alpaca = false;
  Json template_kwargs = {};  // an object, or null

  // The prompt with its input.
  std::string request() const { return input.empty() ? prompt : prompt + "\n\n" + input; }
};

// What a row holds: plain text, a pair or a chat.
using RowContent = std::variant<std::string, Pair, Conversation>;

RowContent read_row(const Json& row, const RowShape& shape);

struct TrainingRow {
  RowContent content;
  float weight = 1;
  std::string mark;                      // why it is not to be trained, if it is not: "label is false"
  std::vector<std::string> unused_keys;  // as paths
  bool lost_nulls = false;               // see RowShape::may_be_padded
};

TrainingRow read_training_row(const Json& row, const RowShape& shape);

}  // namespace lathe
