#include <array>

#include "chat/conversation.h"
#include "core/error.h"
#include "data/preferences/preference_rows.h"
#include "formats/fields.h"

namespace lathe {
namespace {

constexpr std::array<const char*, 2> kPairKeys[] = {{"chosen", "rejected"},
                                                    {"preferred_output", "non_preferred_output"},
                                                    {"chosen_response", "rejected_response"},
                                                    {"response_chosen", "response_rejected"}};

std::string named_key(const Json& row, const std::string& path) {
  if (!find_field(row, path))
    fail_input("\"{}\" is missing (found {}). Check the key flags.", path, list_keys(row));
  return path;
}

// Empty if the row has none.
std::string label_key(const Json& row, const RowKeys& keys) {
  if (!keys.label.empty()) return named_key(row, keys.label);
  for (const char* key : {"label", "kto_tag"}) {
    if (find_field(row, key)) return key;
  }
  return "";
}

std::optional<std::array<std::string, 2>> pair_keys(const Json& row, const RowKeys& keys) {
  if (!keys.chosen.empty() || !keys.rejected.empty()) {
    return {{named_key(row, keys.chosen.empty() ? "chosen" : keys.chosen),
             named_key(row, keys.rejected.empty() ? "rejected" : keys.rejected)}};
  }
  for (const auto& [chosen, rejected] : kPairKeys) {
    if (find_field(row, chosen) && find_field(row, rejected)) return {{chosen, rejected}};
  }
  return {};
}

// Of its first or last message. Empty if it is no chat.
std::string role_at_end(const Json& row, const std::string& key, bool last) {
  const Json& value = require_field(row, key);
  if (!is_message_list(value)) return "";
  Conversation chat;
  chat.add_all(value, key);
  return (last ? chat.messages.back() : chat.messages.front())["role"].get<std::string>();
}

std::optional<RowShape> prompt_of_pair(const Json& row, const RowKeys& keys) {
  if (!keys.prompt.empty()) named_key(row, keys.prompt);
  // Published pairs may carry the whole chosen chat as "messages", so this key goes first.
  if (keys.prompt.empty() && find_any(row, {"prompt"}))
    return RowShape{"prompt/completion", "prompt", "", true, keys};
  if (keys.prompt.empty() && find_field(row, "input.messages"))
    return RowShape{"messages", "input.messages", "", true, keys};
  std::optional<RowShape> shape = find_prompt_shape(row, keys);
  if (shape && (shape->kind == "text" || role_at_end(row, shape->first, true) == "assistant") &&
      keys.prompt.empty())
    shape.reset();
  return shape;
}

RowShape pair_shape(const Json& row, const RowKeys& keys, const std::string& chosen,
                    const std::string& rejected) {
  std::optional<RowShape> shape = prompt_of_pair(row, keys);
  const std::string opener = role_at_end(row, chosen, false);
  // Beside whole chats, a prompt that is a text only repeats one of their messages.
  const bool are_whole = (opener == "user" || opener == "system") &&
                         (!shape || !is_message_list(require_field(row, shape->first)));
  if (shape && !are_whole) {
    shape->second = chosen;
  } else {
    shape = RowShape{opener.empty() ? "text" : "messages", chosen, "", true, keys};
  }
  shape->rival = rejected;
  return *shape;
}

}  // namespace

RowShape find_preference_shape(const Json& row, const RowKeys& keys, RowUse use) {
  const bool names_verdict = !keys.label.empty() || !keys.completion.empty();
  if (const auto pair = names_verdict ? std::nullopt : pair_keys(row, keys))
    return pair_shape(row, keys, (*pair)[0], (*pair)[1]);
  const std::string label = label_key(row, keys);
  if (use == RowUse::pairs) {
    fail_input(
        "there is no pair of answers (found {}). Use the keys chosen and rejected, or name yours with "
        "--chosen-key and --rejected-key.{}",
        list_keys(row), label.empty() ? "" : " For single answers with a label, use `lathe kto`.");
  }
  if (label.empty()) {
    fail_input(
        "nothing says whether the answer is good (found {}). Give each row a label of true or false, or "
        "name its key with --label-key, or give pairs with the keys chosen and rejected.",
        list_keys(row));
  }
  RowShape shape = find_example_shape(row, keys);
  if (shape.kind == "text")
    fail_input("\"{}\" is one text. Name the prompt and the answer with --prompt-key and --completion-key.",
               shape.first);
  shape.label = label;
  return shape;
}

std::string preference_kind(const RowShape& shape) {
  if (shape.rival.empty()) return "labelled";
  return shape.kind == "text" ? "paired text" : "paired";
}

}  // namespace lathe
