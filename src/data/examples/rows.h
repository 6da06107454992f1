#pragma once

#include <optional>
#include <string>
#include <variant>

#include "chat/conversation.h"
#include "data/examples/dataset.h"

namespace lathe {

// A request and its answer, both as text.
struct Pair {
  std::string system;
  std::string prompt;
  std::string input;  // what the prompt refers to: Alpaca's input, or a context
  std::string completion;
  bool alpaca = false;

  // The prompt with its input.
  std::string request() const { return input.empty() ? prompt : prompt + "\n\n" + input; }
};

// What a row holds: plain text, a pair or a chat.
using RowContent = std::variant<std::string, Pair, Conversation>;

// Which fields of a row hold what. `second` is empty where one field holds everything.
struct RowShape {
  std::string kind;  // as Dataset::kind
  std::string first;
  std::string second;
  bool detected = true;  // only then are fields such as "system" read without being named
};

// Whether any reader looks for this key by default. `plain` is its plain_name().
bool is_known_key(std::string_view plain);

RowShape find_example_shape(const Json& row, const RowKeys& keys);

// Refuses a row that has the keys of a richer shape too: reading it as `shape` would drop them silently.
void check_same_shape(const Json& row, const RowShape& shape);

// The shape of a row that needs no answer; `second` is empty if it has none. Empty if no key is known.
std::optional<RowShape> find_prompt_shape(const Json& row, const std::string& prompt_key);

// Self-Instruct's input, which training reads and a prompt leaves out.
bool has_instance_input(const Json& row);

// Unpaired preference data holds bad answers too, with the label false.
bool is_marked_bad(const Json& row, const RowShape& shape);

RowContent read_row(const Json& row, const RowShape& shape);

}  // namespace lathe
