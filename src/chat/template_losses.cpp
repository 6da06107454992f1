#include <set>

#include "chat/reasoning.h"
#include "chat/standard_message.h"
#include "chat/templated_chat.h"
#include "core/ascii.h"
#include "core/error.h"

// What a template loses of a chat is found by changing the chat, and seeing whether the rendering changes.
namespace lathe {
namespace {

// A chat whose every text is replaced by numbered probes. What the template cuts at a marker stays between
// them.
struct ProbedTexts {
  Json messages = Json::array();
  std::vector<std::string> subjects;  // what each probe stands for

  std::string add(const std::string& subject) {
    subjects.push_back(subject);
    return fmt::format("{}{}z", kProbe, subjects.size() - 1);
  }

  void add_message(const Json& original, bool is_trained) {
    Json& message = messages.emplace_back(Json::object());
    for (const auto& [key, value] : original.items()) message[key] = key == "content" ? Json("") : value;
    const auto role = original["role"].get<std::string>();
    const Json& content = original["content"];
    // A trained answer is whole in its own example, whatever later prompts show of it.
    const std::string subject = is_trained            ? ""
                                : role == "assistant" ? "untrained answers"
                                                      : role + " messages";
    if (!content.is_string()) {
      const Json object = {{add(subject), 1}};
      message["content"] = content.is_object() ? object : Json::array({object});
    } else if (const auto& text = content.get_ref<const std::string&>(); !trimmed(text).empty()) {
      const bool has_thought = text.find(kThinkClose) != text.npos;
      const std::string thought = has_thought ? add(is_trained ? "" : "the reasoning in " + subject) : "";
      message["content"] = has_thought ? with_reasoning(thought, add(subject)) : add(subject);
    }
    if (is_trained) return;
    if (message.contains("reasoning_content"))
      message["reasoning_content"] = message["reasoning"] = add("the reasoning in " + subject);
    if (!message.contains("tool_calls")) return;
    for (Json& call : message["tool_calls"]) call["function"]["name"] = add("the calls in " + subject);
  }
};

}  // namespace

void TemplatedChat::add_dropped_texts(size_t count, std::vector<std::string>& losses) const {
  ProbedTexts probed;
  for (size_t i = 0; i < count; ++i) {
    probed.add_message(chat_.messages[i], chat_.weights[i] > 0);
    // A prompt style would show these in place of the content.
    if (has_style_fields_) probed.messages.back().erase("input");
  }
  const std::string text = template_.render(probed.messages, chat_.tools, true);
  const std::string_view probe = kProbe;
  for (size_t at = 0; (at = text.find(probe, at)) != text.npos;) {
    at += probe.size();
    const auto index = parse_number<size_t>(std::string_view(text).substr(at, text.find('z', at) - at));
    if (index && *index < probed.subjects.size()) probed.subjects[*index].clear();
  }
  for (const std::string& subject : std::set(probed.subjects.begin(), probed.subjects.end())) {
    if (subject.empty()) continue;
    losses.push_back(
        fmt::format("the chat template leaves out {}, so the model does not see that text. Move it into a "
                    "user message, or "
                    "give another template with --prompt-style.",
                    subject));
  }
}

void TemplatedChat::add_unread_keys(std::vector<std::string>& losses) const {
  const Json& messages = chat_.messages;
  std::set<std::string> keys;
  for (const Json& message : messages) {
    for (const auto& entry : message.items()) {
      if (!is_standard_key(entry.key()) &&
          !(has_style_fields_ && is_one_of(entry.key(), {"instruction", "input"})))
        keys.insert(entry.key());
    }
  }
  if (keys.empty() && chat_.tools.is_null()) return;
  const std::string whole = template_.render(messages, chat_.tools, false);
  const auto is_same = [&](const Json& fewer, const Json& tools) {
    try {
      return template_.render(fewer, tools, false) == whole;
    } catch (const InputError&) {
      return false;  // it needs what was taken away
    }
  };
  if (tools_are_text_) {
    losses.emplace_back(
        "the chat template ignores \"tools\", so they are shown as JSON before the first message.");
  } else if (!chat_.tools.is_null() && is_same(messages, Json())) {
    losses.emplace_back(
        "the chat template ignores \"tools\" in such a chat. Describe them in a system message if the model "
        "should see them.");
  }
  for (const std::string& key : keys) {
    if (template_.mentions(key)) {
      Json fewer = messages;
      for (Json& message : fewer) message.erase(key);
      if (!is_same(fewer, chat_.tools)) continue;
    }
    losses.push_back(unread_key_warning(key));
  }
}

std::vector<std::string> TemplatedChat::losses(const AnswerGaps& gaps) const {
  std::vector<std::string> losses;
  if (calls_are_text_)
    losses.emplace_back("the chat template ignores tool calls, so they are trained as lines of JSON.");
  if (gaps.reasoning)
    losses.emplace_back(
        "the chat template has no place for reasoning, so it is trained between <think> and </think>.");
  if (gaps.closed_reasoning) {
    losses.push_back(
        fmt::format("the chat template's prompt turns reasoning off, but answers have some, which is trained "
                    "after it. {}",
                    template_.mentions("enable_thinking")
                        ? "Turn it on with --chat-template-kwargs '{\"enable_thinking\": true}', or remove "
                          "it from the data."
                        : "Remove it from the data, or give another template with --prompt-style."));
  }
  if (gaps.text_beside_calls)
    losses.emplace_back(
        "the chat template has no place for text beside tool calls, so it is trained before them.");
  if (trimmed(template_.end_of_turn()).empty()) {
    losses.emplace_back(
        "the chat template writes nothing to end an answer, so the model may not learn to stop. End each "
        "with its "
        "EOS token, or give another template with --prompt-style.");
  }
  for (const auto& entry : chat_.template_kwargs.items()) {
    if (!template_.mentions(entry.key()))
      losses.push_back(
          fmt::format("the chat template does not read \"{}\" of chat_template_kwargs.", entry.key()));
  }
  const std::vector<size_t> trained = chat_.trained();
  if (trained.empty()) return losses;
  add_unread_keys(losses);
  if (trained.back() > 0) add_dropped_texts(trained.back(), losses);
  return losses;
}

}  // namespace lathe
