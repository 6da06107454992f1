#include "data/examples/rows.h"

#include <algorithm>

#include "chat/marks.h"
#include "chat/messages.h"
#include "chat/reasoning.h"
#include "chat/standard_message.h"
#include "chat/tools.h"
#include "core/ascii.h"
#include "core/error.h"
#include "data/examples/unused_keys.h"
#include "formats/fields.h"
#include "formats/python_literal.h"

namespace lathe {
namespace {

// Earlier turns, as messages or as [request, answer] pairs. They are context, and not trained.
void add_history(Conversation& chat, const Json& history) {
  if (is_message_list(history)) return chat.add_all(history, "history", false);
  for (const Json& turn : history) {
    if (!turn.is_array() || turn.size() != 2)
      fail_input("\"history\" must be a list of [request, answer] pairs.");
    chat.add("user", text_of(turn[0], "history"));
    chat.add("assistant", text_of(turn[1], "history"), false);
  }
}

// Preference sets often start an answer's messages with those of its prompt.
void add_answer_messages(Conversation& chat, const Json& list, const std::string& name) {
  Conversation answer{.tools = chat.tools};
  answer.add_all(list, name);
  chat.losses.merge(answer.losses);
  const auto same = [](const Json& a, const Json& b) {
    return a["role"] == b["role"] && a["content"] == b["content"];
  };
  const Json &prompt = chat.messages, &more = answer.messages;
  size_t repeated = std::min(prompt.size(), more.size() - 1);
  while (repeated > 0 &&
         !std::equal(prompt.end() - static_cast<ptrdiff_t>(repeated), prompt.end(), more.begin(), same))
    --repeated;
  for (size_t i = repeated; i < more.size(); ++i) {
    chat.messages.push_back(more[i]);
    chat.weights.push_back(answer.weights[i]);
  }
}

// Tells turns or tools, which may be stored as text, from a column that only has such a name.
bool lists_structures(const Json& value) {
  if (!value.is_string()) {
    return value.is_array() && (value.front().is_structured() ||
                                (value.front().is_string() &&
                                 trimmed(value.front().get_ref<const std::string&>()).starts_with('{')));
  }
  const std::string_view text = trimmed(value.get_ref<const std::string&>());
  const size_t next = text.find_first_not_of(" \n", 1);
  return text.starts_with('[') && next != text.npos && std::string_view("[]{(").find(text[next]) != text.npos;
}

Json* last_of_role(Conversation& chat, const char* role) {
  const auto found = std::find_if(chat.messages.rbegin(), chat.messages.rend(),
                                  [&](const Json& message) { return message["role"] == role; });
  return found == chat.messages.rend() ? nullptr : &*found;
}

// Reads a row, and remembers which of its values it used.
class RowReader {
 public:
  RowReader(const Json& row, const RowShape& shape) : row_(row), shape_(shape), keys_(shape.named) {}

  RowContent content() {
    const Json& first = use(require_field(row_, shape_.first));
    if (shape_.kind == "text") return text_of(first, shape_.first);
    const Json* second = shape_.second.empty() ? nullptr : &use(require_field(row_, shape_.second));
    if (shape_.detected && shape_.second == kFirstInstance && find_field(row_, "instances.1"))
      fail_input(
          "this row has several instances. Give each a row of its own, with instruction, input and output.");
    const bool first_is_list = shape_.is_chat() || is_message_list(first);
    const bool second_is_list = second && is_message_list(*second);

    Pair pair{.alpaca = shape_.kind == "alpaca"};
    pair.template_kwargs = parsed(find_any(row_, {"chat_template_kwargs"}), "chat_template_kwargs");
    if (!first_is_list) pair.prompt = first.is_object() ? text(&first) : text_of(first, shape_.first);
    pair.input = input(first_is_list);
    if (second && !second_is_list) pair.completion = text(second, shape_.second);
    if (repeats_prompt(pair)) pair.completion.erase(0, pair.prompt.size());
    const std::string thought = text(optional(keys_.reasoning, {}));
    const Json history = parsed(find_history(), "history");
    const Json* tools = find_tools();
    const Json* system = optional(keys_.system, {"system", "system_prompt"});
    if (tools) use(*tools);
    if (!first_is_list && !second_is_list && history.empty() && (!tools || *tools == "[]")) {
      pair.system = text(system);
      if (thought.empty()) return pair;
      Json answer = {{"content", std::move(pair.completion)}};
      add_thought(answer, thought);
      pair.completion = with_reasoning(answer["reasoning"].get<std::string>(), content_of(answer));
      return pair;
    }

    Conversation chat{.template_kwargs = std::move(pair.template_kwargs)};
    if (tools) chat.set_tools(*tools);
    add_history(chat, history);
    if (first_is_list) {
      chat.add_all(first, shape_.first, second == nullptr);
      if (Json* request = pair.input.empty() ? nullptr : last_of_role(chat, "user"))
        (*request)["content"] = content_of(*request) + "\n\n" + pair.input;
    } else {
      chat.add("user", pair.request());
      if (!second_is_list) chat.input = pair.input;
    }
    if (second_is_list) {
      add_answer_messages(chat, *second, shape_.second);
    } else if (second) {
      chat.add("assistant", std::move(pair.completion));
    }
    if (Json* answer = last_of_role(chat, "assistant")) add_thought(*answer, thought);
    for (Json& message : chat.messages) {
      if (message["content"].is_structured()) message["content"] = unpadded(message["content"]);
    }
    if (system) add_system(chat, *system);
    use_copies_of(chat);
    return chat;
  }

  void read_marks(TrainingRow& row) {
    for (const std::string& key : {shape_.rival, shape_.label}) {
      if (!key.empty()) use(require_field(row_, key));
    }
    if (!keys_.weight.empty() && (!keys_.weight_is_optional || find_field(row_, keys_.weight)))
      row.weight = weight_of(use(require_field(row_, keys_.weight)), keys_.weight);
    if (row.weight == 0) row.mark = keys_.weight + " is 0";
    for (const auto& [key, value] : row_.items()) {
      if (is_used(value)) continue;
      // Unpaired preference data holds bad answers too, with the label false. Other labels are classes.
      const bool is_verdict =
          (shape_.is_chat() || shape_.second == "completion") && plain_name(key) == "label" &&
          is_one_of(plain_name(value.is_string() ? value.get<std::string>() : to_line(value)),
                    {"true", "false"});
      const std::optional<bool> trains = is_verdict ? truth_of(value) : trains_by_mark(key, value);
      if (!trains) continue;
      use(value);
      if (!*trains) row.mark = fmt::format("{} is {}", key, truth_of(value) == true ? "true" : "false");
    }
    row.unused_keys = unused_keys_of(row_, used_);
    row.lost_nulls = lost_nulls_;
  }

 private:
  const Json& use(const Json& value) { return *used_.emplace_back(&value); }

  bool is_used(const Json& value) const {
    return std::find(used_.begin(), used_.end(), &value) != used_.end();
  }

  // Preference sets may start each answer with its prompt.
  bool repeats_prompt(const Pair& pair) const {
    const auto repeats = [&](const std::string& answer) {
      return answer.size() > pair.prompt.size() && answer.starts_with(pair.prompt);
    };
    if (shape_.rival.empty()) return shape_.second == "chosen" && repeats(pair.completion);
    const Json& rival = require_field(row_, shape_.rival);
    return repeats(pair.completion) && rival.is_string() && repeats(rival.get_ref<const std::string&>());
  }

  // The named field, or else the first of the usual ones that holds something.
  const Json* optional(const std::string& named, std::initializer_list<std::string_view> usual) const {
    if (!named.empty()) {
      const Json* value = find_field(row_, named);
      return value && !is_blank(*value) ? value : nullptr;
    }
    for (const std::string_view key : usual) {
      const Json* value = shape_.detected ? find_field(row_, key) : nullptr;
      if (value && !is_blank(*value) && !is_used(*value)) return value;
    }
    return nullptr;
  }

  // Each of the usual fields that holds something, and then the named one.
  std::string input(bool only_named) {
    std::string joined;
    const auto add = [&](const Json* value) {
      if (value && !is_used(*value)) joined += (joined.empty() ? "" : "\n\n") + text(value);
    };
    if (!only_named && shape_.second == kFirstInstance) add(optional("", {"instances.0.input"}));
    for (const char* key : {"input", "context"}) add(only_named ? nullptr : optional("", {key}));
    add(optional(keys_.input, {}));
    return joined;
  }

  Json unpadded(const Json& value) {
    if (!shape_.may_be_padded) return value;
    Json kept = without_nulls(value);
    lost_nulls_ |= kept != value;
    return kept;
  }

  // Objects and lists stay JSON.
  std::string text(const Json* value, std::string_view name = "a field") {
    if (value == nullptr) return "";
    return use(*value).is_structured() ? to_json_text(unpadded(*value)) : text_of(*value, name);
  }

  // Tables, and some writers, store a list or an object as text.
  Json parsed(const Json* value, const std::string& name) {
    if (value == nullptr || is_blank(use(*value))) return nullptr;
    Json json = value->is_string() ? parse_literal(value->get_ref<const std::string&>(), name) : *value;
    // Arrow pads an object with the keys of other rows.
    for (auto entry = json.begin(); json.is_object() && entry != json.end();)
      entry = entry->is_null() ? json.erase(entry) : std::next(entry);
    return json;
  }

  const Json* find_history() const {
    const Json* history = optional(keys_.history, {"history"});
    return history && (!keys_.history.empty() || lists_structures(*history)) ? history : nullptr;
  }

  // At the top of the row, or beside messages that lie deeper.
  const Json* find_tools() const {
    const Json* tools = find_any(row_, {"tools", "functions"});
    const size_t dot = shape_.first.rfind('.');
    const Json* parent =
        tools || dot == std::string::npos ? nullptr : find_field(row_, shape_.first.substr(0, dot));
    if (parent) tools = find_any(*parent, {"tools"});
    return tools && !is_blank(*tools) && (shape_.is_chat() || lists_structures(*tools)) ? tools : nullptr;
  }

  // Published sets often repeat a message under a key of its own, such as "prompt".
  void use_copies_of(const Conversation& chat) {
    for (const Json& value : row_) {
      const auto is_copied = [&](const Json& message) { return message["content"] == value; };
      if (value.is_string() && std::any_of(chat.messages.begin(), chat.messages.end(), is_copied)) use(value);
    }
  }

  // A chat's own system message wins, unless the user named the field. Then it has both.
  void add_system(Conversation& chat, const Json& system) {
    Json& first = chat.messages.front();
    if (first["role"] != "system") return chat.set_default_system(text(&system));
    if (first["content"] == system) {
      use(system);
    } else if (!keys_.system.empty()) {
      first["content"] = text(&system) + "\n\n" + content_of(first);
    }
  }

  const Json& row_;
  const RowShape& shape_;
  const RowKeys& keys_;
  std::vector<const Json*> used_;
  bool lost_nulls_ = false;
};

}  // namespace

RowContent read_row(const Json& row, const RowShape& shape) { return RowReader(row, shape).content(); }

TrainingRow read_training_row(const Json& row, const RowShape& shape) {
  RowReader reader(row, shape);
  TrainingRow read{reader.content()};
  reader.read_marks(read);
  return read;
}

}  // namespace lathe
