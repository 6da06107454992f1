#include "chat/standard_message.h"

#include <algorithm>
#include <utility>

#include "chat/marks.h"
#include "chat/messages.h"
#include "chat/reasoning.h"
#include "chat/tools.h"
#include "core/ascii.h"
#include "core/error.h"
#include "formats/fields.h"

namespace lathe {
namespace {

// Goes before a key that would replace a standard one, such as a user message's "reasoning".
constexpr std::string_view kRepeatedKey = "other ";

std::string standard_role(const Json& written) {
  std::string role = plain_name(text_of(written, "role"));
  if (is_one_of(role, {"user", "human"})) return "user";
  if (is_one_of(role, {"assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"}))
    return "assistant";
  if (is_one_of(role, {"system", "developer"})) return "system";
  if (is_one_of(role, {"tool", "function", "observation", "functionresponse", "ipython"})) return "tool";
  if (role == "functioncall") return role;
  fail_input("the role {} is unknown. Use system, user, assistant or tool.", to_line(written));
}

bool is_reasoning_name(std::string_view plain) {
  return is_one_of(plain,
                   {"reasoningcontent", "reasoning", "thinking", "thought", "reasoningtext", "summarytext"});
}

bool is_media_name(std::string_view plain) {
  return is_one_of(plain, {"image", "imageurl", "inputimage", "audio", "inputaudio", "audiourl", "video",
                           "videourl", "inputfile", "toolresult"});
}

void append_line(std::string& text, std::string_view more) {
  if (!text.empty() && !more.empty()) text += '\n';
  text += more;
}

// Text in parts, as the APIs send it. Any other list is JSON, although its items may have a "type" too.
bool is_content_part(const Json& item) {
  if (!item.is_object()) return false;
  const Json* type = find_any(item, {"type"});
  if (type == nullptr) return item.size() == 1 && find_any(item, {"text", "image_url", "image", "refusal"});
  const std::string kind = type->is_string() ? plain_name(type->get_ref<const std::string&>()) : "";
  return is_reasoning_name(kind) || is_media_name(kind) ||
         is_one_of(kind, {"text", "inputtext", "outputtext", "refusal", "tooluse", "toolcall"});
}

// A list of strings alone is the user's parts, but an answer's or a tool's JSON.
bool is_part_list(const Json& content, bool may_be_json) {
  const auto is_text = [](const Json& item) { return item.is_string(); };
  const auto is_part = [](const Json& item) { return item.is_string() || is_content_part(item); };
  if (!content.is_array() || !std::all_of(content.begin(), content.end(), is_part)) return false;
  return !may_be_json || !std::all_of(content.begin(), content.end(), is_text);
}

// The first of `keys` that holds something, or else the first that is not null.
const Json* find_filled(const Json& object, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    if (const Json* value = find_any(object, {key}); value && !is_blank(*value)) return value;
  }
  return find_any(object, keys);
}

class MessageReader {
 public:
  MessageReader(const Json& written, const Json& tools) : written_(written), tools_(tools) {}

  StandardMessage read() {
    const Json* role = find_any(written_, {"role", "from"});
    if (role == nullptr)
      fail_input("the role is missing or null (found {}). Fill it in.", list_keys(written_));
    role_ = standard_role(*role);
    const Json* content = find_filled(written_, {"content", "value", "refusal"});
    const Json* calls = find_filled(written_, {"tool_calls", "function_call"});
    if (role_ == "functioncall") {
      role_ = "assistant";
      if (content) read_sharegpt_calls(*content);
    } else if (content) {
      read_content(*content);
    }
    if (calls) add_calls(*calls);
    Json others = Json::object();
    for (const auto& [key, value] : written_.items()) {
      if (!value.is_null() && &value != role && &value != content && &value != calls)
        read_other(key, value, others);
    }
    if (!content && calls_.empty() && thought_.empty())
      fail_input("the content is missing or null (found {}). Fill it in.", list_keys(written_));

    Json message = {{"role", role_}};
    message["content"] = result_.is_null() ? Json(std::move(text_)) : std::move(result_);
    if (!calls_.empty()) message["tool_calls"] = std::move(calls_);
    add_thought(message, thought_);
    message.update(others);
    return {std::move(message), weight_, std::move(losses_)};
  }

 private:
  void add_calls(const Json& calls) {
    for (Json& call : standard_calls(calls, tools_, losses_)) calls_.push_back(std::move(call));
  }

  // ShareGPT keeps the calls in place of the content, perhaps after a thought.
  void read_sharegpt_calls(const Json& content) {
    const auto parts =
        content.is_string() ? split_reasoning(content.get_ref<const std::string&>()) : std::nullopt;
    if (parts) thought_ = parts->thought;
    add_calls(parts ? Json(parts->answer) : content);
  }

  void read_content(const Json& content) {
    if (is_part_list(content, role_ == "tool" || (role_ == "assistant" && !content.empty()))) {
      for (const Json& part : content) read_part(part);
    } else if (!content.is_structured()) {
      text_ = text_of(content, "content");
    } else if (role_ == "tool") {
      result_ = content;
    } else if (content.is_object() && content.value("type", Json()) == "text" && content.contains("text")) {
      read_part(content);
    } else {
      text_ = to_json_text(content);
    }
  }

  void read_part(const Json& part) {
    const Json* type = find_any(part, {"type"});
    const std::string kind = type ? plain_name(text_of(*type, "type")) : "";
    if (role_ == "assistant") refuse_partial_marks(part);
    if (is_one_of(kind, {"tooluse", "toolcall"})) return add_calls(part);
    const Json* piece =
        part.is_string() ? &part : find_filled(part, {"text", "refusal", "thinking", "reasoning"});
    if (piece == nullptr || is_media_name(kind))
      fail_input("a part of the content has no text (found {}). Only text is supported.", list_keys(part));
    const bool is_thought = role_ == "assistant" && is_reasoning_name(kind);
    append_line(is_thought ? thought_ : text_, text_of(*piece, "text"));
    if (!part.is_object()) return;
    for (const auto& [key, value] : part.items()) {
      if (&value != type && &value != piece && !is_blank(value) && !weight_by_mark(key, value))
        losses_.push_back(
            fmt::format("the key \"{}\" of a content part is not used. Only its text is.", key));
    }
  }

  // Templates read other keys too, such as a tool result's name.
  void read_other(const std::string& key, const Json& value, Json& others) {
    const std::string plain = plain_name(key);
    const bool is_empty_alternative =
        is_blank(value) && (value.is_structured() || is_one_of(plain, {"content", "value", "refusal"}));
    const auto weight = weight_by_mark(key, value);
    if (weight && (role_ == "assistant" || *weight == 0)) {
      weight_ = weight_.value_or(1) * *weight;
    } else if (role_ == "assistant" && is_reasoning_name(plain) && value.is_string()) {
      // Servers send the same thought under two names.
      if (value != thought_) append_line(thought_, value.get_ref<const std::string&>());
    } else if (role_ == "assistant" && is_one_of(plain, {"traindetail", "trainingdetail"})) {
      for (const Json& span : value) refuse_partial_marks(span);
    } else if (!(plain == "type" && value == "message") && !is_empty_alternative) {
      const std::string name = plain == "toolcallid" ? "tool_call_id" : lower_case(trimmed(key));
      others[is_standard_key(name) ? std::string(kRepeatedKey) + name : name] = value;
    }
  }

  const Json &written_, &tools_;
  std::string role_, text_, thought_;
  Json result_;  // of a tool, if it is an object or a list
  Json calls_ = Json::array();
  std::optional<float> weight_;
  std::vector<std::string> losses_;
};

}  // namespace

StandardMessage standard_message(const Json& written, const Json& tools) {
  if (!written.is_object())
    fail_input("found {}. Write an object with role and content.", written.type_name());
  return MessageReader(written, tools).read();
}

void add_thought(Json& message, std::string thought) {
  if (thought.empty()) return;
  const auto keep = [&](std::string_view other) {
    if (trimmed(other) != trimmed(thought)) append_line(thought, other);
  };
  if (message.contains("reasoning")) keep(message["reasoning"].get_ref<const std::string&>());
  if (const auto inside = split_reasoning(message["content"].get_ref<const std::string&>())) {
    keep(inside->thought);
    message["content"] = std::string(inside->answer);
  }
  message["reasoning"] = thought;
  message["reasoning_content"] = std::move(thought);
}

bool is_standard_key(std::string_view key) {
  return is_one_of(key, {"role", "content", "tool_calls", "reasoning_content", "reasoning"});
}

std::string unread_key_warning(std::string_view key) {
  if (key.starts_with(kRepeatedKey)) key.remove_prefix(kRepeatedKey.size());
  if (weight_by_mark(key, true))
    return fmt::format(
        "the key \"{}\" of messages is not used: it marks only the assistant's, as true or false.", key);
  if (is_one_of(key, {"tool_call_id", "name", "id"}))
    return fmt::format(
        "the key \"{}\" of messages is not used, as the model's chat format has no place for it.", key);
  return fmt::format(
      "the key \"{}\" of messages is not used. If it marks bad answers, give those \"weight\": 0. If the "
      "model should "
      "see it, give a template that reads it with --prompt-style.",
      key);
}

}  // namespace lathe
