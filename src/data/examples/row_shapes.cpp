#include "data/examples/row_shapes.h"

#include <algorithm>

#include "chat/answer_frame.h"
#include "chat/conversation.h"
#include "core/ascii.h"
#include "core/error.h"
#include "formats/fields.h"

namespace lathe {
namespace {

constexpr const char* kPair = "prompt/completion";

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
  RowShape shape{kPair, keys.prompt, keys.completion, false, keys};
  if (!keys.text.empty()) shape = {"text", keys.text, "", false, keys};
  for (const std::string& path : {shape.first, shape.second}) {
    if (!has(row, path))
      fail_input("\"{}\" is missing (found {}). Check the key flags.", path, list_keys(row));
  }
  if (!keys.text.empty()) {
    if (is_message_list(require_field(row, keys.text))) shape.kind = "messages";
  } else if (shape.first.empty()) {
    shape.first = find_partner(row, shape.second, &KnownShape::first, "--prompt-key");
    // The prompt is then read as `generate` reads it from the same row.
    const auto sampled = find_prompt_shape(row, {});
    if (sampled && sampled->first == shape.first) shape.kind = sampled->kind;
    shape.detected = true;
  } else if (shape.second.empty()) {
    shape.second = find_partner(row, shape.first, &KnownShape::second, "--completion-key");
  }
  return shape;
}

// As two texts do that each hold the prompt.
bool share_their_start(const Json& a, const Json& b) {
  constexpr size_t kEnough = 16;
  return a.is_string() && b.is_string() &&
         common_prefix(a.get_ref<const std::string&>(), b.get_ref<const std::string&>()) >= kEnough;
}

// The flags that train the chosen answer after its whole prompt.
std::string flags_for_chosen(const Json& row, const Json& chosen) {
  const auto prompt = find_prompt_shape(row, {});
  const bool has_prompt = prompt && prompt->kind != "text";
  // A list of messages may repeat the prompt, and so may a text if there is no other.
  Conversation answer;
  if (is_message_list(chosen)) answer.add_all(chosen, "chosen");
  const bool holds_prompt = !answer.messages.empty() && answer.messages.front()["role"] != "assistant";
  if (!has_prompt && !holds_prompt && !share_their_start(chosen, *find_field(row, "rejected"))) {
    // The longest other text is the likeliest prompt.
    std::string key;
    size_t longest = 0;
    for (const auto& [name, value] : row.items()) {
      const size_t size = value.is_string() ? value.get_ref<const std::string&>().size() : 0;
      if (size <= longest || is_one_of(plain_name(name), {"chosen", "rejected", "system", "id"})) continue;
      key = name;
      longest = size;
    }
    if (!key.empty()) return fmt::format("--prompt-key {} --completion-key chosen", key);
  }
  if (!has_prompt || (holds_prompt && !is_message_list(require_field(row, prompt->first))))
    return std::string("--text-key chosen") +
           (holds_prompt && find_any(row, {"system"}) ? " --system-key system" : "");
  if (prompt->is_chat())
    return fmt::format("--prompt-key {} --completion-key chosen{}", prompt->first,
                       find_any(row, {"system"}) ? " --system-key system" : "");
  return "--completion-key chosen";
}

void refuse_preferences(const Json& row) {
  if (const Json* chosen = find_any(row, {"chosen"}); chosen && has(row, "rejected")) {
    fail_input(
        "this is preference data, which `lathe dpo` and `lathe kto` train on. To use only the chosen "
        "answers, "
        "pass {}.",
        flags_for_chosen(row, *chosen));
  }
}

bool ends_in_answer(const Json& messages) {
  Conversation chat;
  chat.add_all(messages, "messages");
  return chat.messages.back()["role"] == "assistant";
}

// Row formats that other tools train on and Lathe refuses, each with its own remedy.
void refuse_other_shapes(const Json& row) {
  refuse_preferences(row);
  if (has(row, "preferred_output")) {
    fail_input(
        "this is preference data, which `lathe dpo` and `lathe kto` train on. To use only the preferred "
        "answers, pass --prompt-key input.messages --completion-key preferred_output.");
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
  return is_one_of(plain, {"content", "ids", "inputids", "instances", "chosen", "rejected", "chosenresponse",
                           "rejectedresponse", "responsechosen", "responserejected"}) ||
         std::any_of(std::begin(kKnownShapes), std::end(kKnownShapes),
                     [&](const KnownShape& known) { return plain == known.first || plain == known.second; });
}

bool has_instance_input(const Json& row) {
  const Json* input = find_field(row, "instances.0.input");
  return input && input->is_string() && !trimmed(input->get_ref<const std::string&>()).empty();
}

RowShape find_example_shape(const Json& row, const RowKeys& keys) {
  if (!keys.prompt.empty() || !keys.completion.empty() || !keys.text.empty()) return named_shape(row, keys);
  for (const KnownShape& known : kKnownShapes) {
    if (!has(row, known.first) || !has(row, known.second)) continue;
    RowShape shape{known.kind, known.first, known.second, true, keys};
    // ShareGPT's preference rows hold the prompt as a chat.
    if (shape.is_chat() && find_any(row, {"chosen"}) && !ends_in_answer(require_field(row, shape.first)))
      refuse_preferences(row);
    return shape;
  }
  refuse_other_shapes(row);
  fail_input(
      "cannot tell what to train on (found {}). Use the keys messages, conversations, prompt and completion, "
      "instruction and output, or text; or name yours with --prompt-key and --completion-key, or "
      "--text-key.",
      list_keys(row));
}

void check_same_shape(const Json& row, const RowShape& shape) {
  if (!shape.detected || !shape.named.completion.empty()) return;
  const RowShape own = find_example_shape(row, {});
  if (own.first == shape.first && own.second == shape.second) return;
  const auto keys = [](const RowShape& of) {
    return of.second.empty() ? of.first : of.first + "/" + of.second;
  };
  fail_input("this row has the shape {} (found {}), but the first row has {}. Give every row the same keys.",
             keys(own), list_keys(row), keys(shape));
}

std::optional<RowShape> find_prompt_shape(const Json& row, const RowKeys& keys) {
  if (!keys.prompt.empty()) return RowShape{kPair, keys.prompt, "", false, keys};
  // A row with an answer is laid out as training lays it out.
  for (const bool with_answer : {true, false}) {
    for (const KnownShape& known : kKnownShapes) {
      if (with_answer && known.first == std::string_view("text")) continue;
      if (known.second == std::string_view(kFirstInstance)) continue;
      if (find_any(row, {known.first}) && (!with_answer || has(row, known.second)))
        return RowShape{known.kind, known.first, with_answer ? known.second : "", true, keys};
    }
  }
  return {};
}

}  // namespace lathe
