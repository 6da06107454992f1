#include "data/examples/rows.h"

#include <algorithm>

#include "core/ascii.h"
#include "core/error.h"
#include "formats/fields.h"

namespace lathe {
namespace {

constexpr const char* kPair = "prompt/completion";
constexpr const char* kFirstInstance = "instances.0.output";  // Self-Instruct's

struct KnownShape {
  const char* kind;
  const char* first;
  const char* second = "";
};

// The first that fits wins: published sets often carry a ready-made "text" or "prompt" beside richer fields.
constexpr KnownShape kKnownShapes[] = {{"messages", "messages"},
                                       {"sharegpt", "conversations"},
                                       {"messages", "conversation"},
                                       {kPair, "prompt", "completion"},
                                       {"alpaca", "instruction", "output"},
                                       {kPair, "instruction", "response"},
                                       {kPair, "instruction", "answer"},
                                       {kPair, "prompt", "response"},
                                       {kPair, "prompt", "answer"},
                                       {kPair, "prompt", "output"},
                                       {kPair, "question", "answer"},
                                       {kPair, "question", "response"},
                                       {kPair, "query", "response"},
                                       {kPair, "query", "answer"},
                                       {kPair, "problem", "solution"},
                                       {kPair, "input", "output"},
                                       {kPair, "input", "target"},
                                       {kPair, "inputs", "targets"},
                                       {kPair, "user", "assistant"},
                                       {"text", "text"},
                                       {"alpaca", "instruction", kFirstInstance}};

bool has(const Json& row, std::string_view key) { return key.empty() || find_field(row, key) != nullptr; }

// The key that goes with the one the user named.
std::string find_partner(const Json& row, const std::string& named, const char* KnownShape::*side,
                         const char* flag) {
  for (const KnownShape& known : kKnownShapes) {
    if (*known.second && has(row, known.*side) && find_field(row, known.*side) != find_field(row, named))
      return known.*side;
  }
  fail_input("no key goes with \"{}\" (found {}). Name it with {}.", named, list_keys(row), flag);
}

RowShape named_shape(const Json& row, const RowKeys& keys) {
  RowShape shape{kPair, keys.prompt, keys.completion, false};
  if (!keys.text.empty()) shape = {"text", keys.text, "", false};
  for (const std::string& path : {shape.first, shape.second}) {
    if (!has(row, path))
      fail_input("\"{}\" is missing (found {}). Check the key flags.", path, list_keys(row));
  }
  if (!keys.text.empty()) {
    if (is_message_list(require_field(row, keys.text))) shape.kind = "messages";
  } else if (shape.first.empty()) {
    shape.first = find_partner(row, shape.second, &KnownShape::first, "--prompt-key");
  } else if (shape.second.empty()) {
    shape.second = find_partner(row, shape.first, &KnownShape::second, "--completion-key");
  }
  return shape;
}

std::string optional_text(const Json& row, const RowShape& shape,
                          std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    const Json* value = shape.detected && key != shape.first ? find_field(row, key) : nullptr;
    if (value == nullptr || value->is_null()) continue;
    std::string text = text_of(*value, key);
    if (!trimmed(text).empty()) return text;
  }
  return "";
}

// Earlier turns, as [request, answer] pairs. They are context, and not trained.
void add_history(Conversation& chat, const Json& history) {
  if (is_message_list(history)) return chat.add_all(history, "history", false);
  for (const Json& turn : history) {
    if (!turn.is_array() || turn.size() != 2)
      fail_input("\"history\" must be a list of [request, answer] pairs.");
    chat.add("user", text_of(turn[0], "history"));
    chat.add("assistant", text_of(turn[1], "history"), false);
  }
}

// Row formats that other tools train on and Lathe refuses, each with its own remedy.
void refuse_other_shapes(const Json& row) {
  if (const Json* chosen = find_any(row, {"chosen"}); chosen && has(row, "rejected")) {
    const bool is_whole = !has(row, "prompt") || (is_message_list(*chosen) && chosen->size() > 1);
    fail_input(
        "this is preference data, and Lathe trains on single answers. To train on the chosen ones, pass {}.",
        is_whole ? "--text-key chosen" : "--prompt-key prompt --completion-key chosen");
  }
  if (has(row, "preferred_output")) {
    fail_input(
        "this is preference data, and Lathe trains on single answers. To train on the preferred ones, pass "
        "--prompt-key input.messages --completion-key preferred_output.");
  }
  if (has(row, "role") && has(row, "content"))
    fail_input("this row is a single message. Write each chat as {{\"messages\": [...]}}.");
  for (const auto& [key, value] : row.items()) {
    if (!value.is_array() || value.empty() || !value.front().is_object()) continue;
    if (is_message_list(value)) fail_input("the messages are under \"{0}\". Pass --text-key {0}.", key);
    const Json& inner = value.front();
    if (value.size() > 1 &&
        std::any_of(std::begin(kKnownShapes), std::end(kKnownShapes), [&](const KnownShape& known) {
          return has(inner, known.first) && has(inner, known.second);
        })) {
      fail_input("the rows are wrapped in \"{0}\". Save that list alone, as jq -c '.{0}[]' does.", key);
    }
  }
}

}  // namespace

bool is_known_key(std::string_view plain) {
  if (plain.empty()) return false;
  return is_one_of(plain, {"content", "ids", "inputids", "instances", "chosen", "rejected"}) ||
         std::any_of(std::begin(kKnownShapes), std::end(kKnownShapes),
                     [&](const KnownShape& known) { return plain == known.first || plain == known.second; });
}

bool is_marked_bad(const Json& row, const RowShape& shape) {
  if (shape.first != "prompt" || shape.second != "completion") return false;
  const Json* label = find_any(row, {"label"});
  return label &&
         (*label == false || (label->is_string() && plain_name(label->get<std::string>()) == "false"));
}

bool has_instance_input(const Json& row) {
  const Json* input = find_field(row, "instances.0.input");
  return input && input->is_string() && !trimmed(input->get_ref<const std::string&>()).empty();
}

RowShape find_example_shape(const Json& row, const RowKeys& keys) {
  if (!keys.prompt.empty() || !keys.completion.empty() || !keys.text.empty()) return named_shape(row, keys);
  for (const KnownShape& known : kKnownShapes) {
    if (has(row, known.first) && has(row, known.second)) return {known.kind, known.first, known.second};
  }
  refuse_other_shapes(row);
  fail_input(
      "cannot tell what to train on (found {}). Use the keys messages, conversations, prompt and completion, "
      "instruction and output, or text; or name yours with --prompt-key and --completion-key, or "
      "--text-key.",
      list_keys(row));
}

void check_same_shape(const Json& row, const RowShape& shape) {
  if (!shape.detected) return;
  const RowShape own = find_example_shape(row, {});
  if (own.first == shape.first && own.second == shape.second) return;
  const auto keys = [](const RowShape& of) {
    return of.second.empty() ? of.first : of.first + "/" + of.second;
  };
  fail_input("this row has the shape {} (found {}), but the first row has {}. Give every row the same keys.",
             keys(own), list_keys(row), keys(shape));
}

std::optional<RowShape> find_prompt_shape(const Json& row, const std::string& prompt_key) {
  if (!prompt_key.empty()) return RowShape{kPair, prompt_key, "", false};
  // A row with an answer is laid out as training lays it out.
  for (const bool with_answer : {true, false}) {
    for (const KnownShape& known : kKnownShapes) {
      if (with_answer && known.first == std::string_view("text")) continue;
      if (known.second == std::string_view(kFirstInstance)) continue;
      if (find_any(row, {known.first}) && (!with_answer || has(row, known.second)))
        return RowShape{known.kind, known.first, with_answer ? known.second : ""};
    }
  }
  return {};
}

RowContent read_row(const Json& row, const RowShape& shape) {
  const Json& first = require_field(row, shape.first);
  if (shape.kind == "text") return text_of(first, shape.first);
  const Json* second = shape.second.empty() ? nullptr : &require_field(row, shape.second);
  if (shape.detected && shape.second == kFirstInstance && has(row, "instances.1"))
    fail_input(
        "this row has several instances. Give each a row of its own, with instruction, input and output.");
  const Json* history = shape.detected ? find_any(row, {"history"}) : nullptr;
  const bool has_history = history && history->is_array() && !history->empty();
  const bool is_chat = shape.kind == "messages" || shape.kind == "sharegpt";
  const bool first_is_list = is_chat || is_message_list(first);
  const bool second_is_list = second && is_message_list(*second);
  const std::string system = optional_text(row, shape, {"system", "system_prompt"});
  Pair pair{.system = system, .alpaca = shape.kind == "alpaca"};
  if (!first_is_list) {
    pair.prompt = text_of(first, shape.first);
    pair.input = shape.second == kFirstInstance
                     ? optional_text(row, shape, {"instances.0.input", "input", "context"})
                     : optional_text(row, shape, {"input", "context"});
  }
  if (second && !second_is_list) pair.completion = text_of(*second, shape.second);
  if (!first_is_list && !second_is_list && !has_history) return pair;

  Conversation chat;
  if (const Json* tools = find_any(row, {"tools", "functions"})) chat.set_tools(*tools);
  if (first_is_list) {
    chat.add_all(first, shape.first, second == nullptr);
  } else {
    if (has_history) add_history(chat, *history);
    chat.add("user", pair.request());
    if (!second_is_list) chat.input = pair.input;
  }
  if (second_is_list) {
    chat.add_all(*second, shape.second);
  } else if (second) {
    chat.add("assistant", pair.completion);
  }
  if (!system.empty() && chat.messages.front()["role"] != "system")
    chat.messages.insert(chat.messages.begin(), Json{{"role", "system"}, {"content", system}});
  return chat;
}

}  // namespace lathe
