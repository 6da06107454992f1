#include "chat/answer_spans.h"

#include <algorithm>
#include <optional>

#include "core/error.h"
#include "text/utf8.h"

namespace lathe {
namespace {

using jinja::List;
using jinja::Value;

// Text that no template would write by itself.
constexpr const char* kProbe = "Zq7probe";

size_t common_prefix(std::string_view a, std::string_view b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

// The marker, such as <|im_end|> or [/INST], that starts at `begin`; empty if none does.
std::string_view marker_at(std::string_view text, size_t begin) {
  if (begin >= text.size() || (text[begin] != '<' && text[begin] != '[')) return {};
  const size_t last = text.find_first_of(text[begin] == '<' ? "<> \n" : "[] \n", begin + 1);
  const bool closed = last != text.npos && (text[last] == '>' || text[last] == ']');
  return closed ? text.substr(begin, last + 1 - begin) : std::string_view();
}

// The length of the common prefix of `text` and `expected`. It never ends inside a marker or a character.
size_t agreement(std::string_view expected, std::string_view text) {
  size_t size = common_prefix(expected, text);
  if (size == expected.size()) return size;
  const size_t opening = expected.substr(0, size).find_last_of("<[");
  if (opening != expected.npos && opening + marker_at(expected, opening).size() > size) return opening;
  while (size > 0 && is_continuation_byte(expected[size])) --size;
  return size;
}

// `tail` is the text after the last answer's content. Returns how much of it ends the turn. That is its first
// marker, or everything through the EOS token if only markers come before that.
size_t end_of_turn_size(std::string_view tail, std::string_view eos) {
  size_t first_end = 0;
  for (size_t at = 0; at < tail.size();) {
    if (!eos.empty() && tail.substr(at).starts_with(eos)) return at + eos.size();
    const size_t marker = marker_at(tail, at).size();
    if (marker == 0 && first_end > 0) break;
    at += std::max<size_t>(marker, 1);
    if (marker > 0 && first_end == 0) first_end = at;
  }
  return first_end > 0 ? first_end : trim_end(tail, is_white_space).size();
}

std::string after_probe(const std::string& chat) {
  const size_t at = chat.rfind(kProbe);
  return at == chat.npos ? "" : chat.substr(at + std::string_view(kProbe).size());
}

// `value` with a change as near the end of its text as possible.
Value altered(const Value& value) {
  if (value.is_string()) return value.string() + kProbe;
  if (value.is_dict())
    return value.get("text").is_string() ? value.with("text", altered(value.get("text")))
                                         : value.with(kProbe, true);
  if (!value.is_list() || !value.is_true()) return kProbe;
  List items = value.list();
  items.back() = altered(items.back());
  return Value(std::move(items));
}

Value altered_message(const Value& message) {
  List calls = tool_calls_of(message);
  if (calls.empty()) return message.with("content", altered(message.get("content")));
  const Value function = function_of(calls.back());
  calls.back() = with_function(calls.back(), function.with("name", altered(function.get("name"))));
  return message.with("tool_calls", Value(std::move(calls)));
}

// An answer starts where the prompt for it ends, and ends where the chat up to it ends. Most templates only
// append, so those two renderings are prefixes of the whole. Others (Qwen3, Mistral) rewrite earlier turns;
// the renderings are then lined up at an anchor, the spot where a change to a nearby message first shows.
class AnswerFinder {
 public:
  AnswerFinder(std::string_view text, const List& messages, const RenderChat& render,
               const AnswerFrame& frame)
      : text_(text), messages_(messages), render_(render), frame_(frame) {}

  std::optional<size_t> begin_of(size_t index) const {
    if (index == 0) return end_of_first_header();
    const std::string prompt = render_(first(index), true);
    if (text_.starts_with(prompt)) return prompt.size();
    const auto in_prompt = anchor(prompt, index, true, index - 1);
    const auto in_text = anchor(text_, messages_.size(), false, index - 1);
    if (!in_prompt || !in_text) return std::nullopt;
    const std::string_view expected = std::string_view(prompt).substr(*in_prompt);
    const size_t agreed = agreement(expected, text_.substr(*in_text));
    // A generation prompt may open a reasoning block after the role header. A finished turn does not show it.
    const size_t missing = expected.size() - agreed;
    if (missing > 0 && missing >= frame_.header.size()) return std::nullopt;
    return *in_text + agreed;
  }

  std::optional<size_t> end_of(size_t index) const {
    const std::string so_far =
        index + 1 == messages_.size() ? std::string(text_) : render_(first(index + 1), false);
    std::string_view turn = so_far;
    if (turn.ends_with(frame_.trailer)) turn.remove_suffix(frame_.trailer.size());
    turn = trim_end(turn, is_white_space);
    if (text_.starts_with(turn)) return past_late_end(turn.size());
    const auto in_turn = anchor(so_far, index + 1, false, index);
    const auto in_text = anchor(text_, messages_.size(), false, index);
    if (!in_turn || !in_text) return std::nullopt;
    const std::string_view expected = turn.substr(std::min(*in_turn, turn.size()));
    const size_t agreed = agreement(expected, text_.substr(*in_text));
    const size_t end = *in_text + agreed;
    if (agreed == expected.size()) return past_late_end(end);
    // The last turn of a chat may close with another token than earlier ones do.
    const std::string_view closing = marker_at(text_, end);
    if (closing.empty() || marker_at(expected, agreed) != expected.substr(agreed)) return std::nullopt;
    return end + closing.size();
  }

 private:
  List first(size_t count) const {
    return {messages_.begin(), messages_.begin() + static_cast<ptrdiff_t>(count)};
  }

  // Where message `index` ends within `rendered`, the rendering of the first `count` messages.
  std::optional<size_t> anchor(std::string_view rendered, size_t count, bool prompt, size_t index) const {
    List changed = first(count);
    changed[index] = altered_message(changed[index]);
    const std::string other = render_(changed, prompt);
    return other == rendered ? std::nullopt : std::optional(common_prefix(rendered, other));
  }

  // Few templates can render an empty chat. Searching for the header is safe here, because no earlier message
  // could quote it.
  std::optional<size_t> end_of_first_header() const {
    const size_t at = frame_.header.empty() ? text_.npos : text_.find(frame_.header);
    const auto content = anchor(text_, messages_.size(), false, 0);
    return at != text_.npos && content && at <= *content ? std::optional(at + frame_.header.size())
                                                         : std::nullopt;
  }

  size_t past_late_end(size_t end) const {
    const std::string_view rest = trim_start(text_.substr(end), is_white_space);
    if (frame_.late_end.empty() || !rest.starts_with(frame_.late_end)) return end;
    return text_.size() - rest.size() + frame_.late_end.size();
  }

  std::string_view text_;
  const List& messages_;
  const RenderChat& render_;
  const AnswerFrame& frame_;
};

}  // namespace

AnswerFrame AnswerFrame::probe(const RenderChat& render, const std::string& eos_token) {
  const Value question = Value::dict({"role", "content"}, {"user", "Hello"});
  const Value answer = Value::dict({"role", "content"}, {"assistant", kProbe});
  AnswerFrame frame;
  try {
    const std::string prompt = render({question}, true);
    frame.header = prompt.substr(agreement(prompt, render({question}, false)));
    const std::string tail = after_probe(render({question, answer}, false));
    size_t closing = end_of_turn_size(tail, eos_token);
    // An EOS token that follows only the last turn's own end token belongs to the chat, not to the turn.
    const std::string inner_tail = after_probe(render({question, answer, question}, false));
    const std::string shared = tail.substr(0, agreement(tail.substr(0, closing), inner_tail));
    if (const size_t size = trim_end(shared, is_white_space).size(); size > 0) closing = size;
    frame.trailer = tail.substr(closing);
    if (closing == 0) frame.late_end = eos_token;
  } catch (const InputError&) {
    // A template may refuse this minimal chat. If it refuses real chats too, the error is reported then.
  }
  return frame;
}

std::vector<TextSpan> find_answers(const std::string& text, const List& messages, const RenderChat& render,
                                   const AnswerFrame& frame, const std::string& file) {
  const AnswerFinder finder(text, messages, render, frame);
  std::vector<TextSpan> answers;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (messages[i].get("role") != "assistant") continue;
    const auto begin = finder.begin_of(i);
    const auto end = finder.end_of(i);
    if (!begin || !end || *begin >= *end || (!answers.empty() && *begin < answers.back().end))
      fail_input(
          "{}: cannot tell which text the template writes for message {}, the assistant's. "
          "Use a template that renders each turn in order, or train on prompts and completions.",
          file, i + 1);
    const std::string_view answer = std::string_view(text).substr(*begin, *end - *begin);
    for (const Value& call : tool_calls_of(messages[i])) {
      const Value name = function_of(call).get("name");
      if (name.is_string() && answer.find(name.string()) == answer.npos)
        fail_input(
            "{}: the template leaves out the call to '{}' in message {}. Use a template that supports tools.",
            file, name.string(), i + 1);
    }
    answers.push_back({*begin, *end});
  }
  return answers;
}

Value function_of(const Value& call) { return call.get("function").is_dict() ? call.get("function") : call; }

Value with_function(const Value& call, const Value& function) {
  return call.get("function").is_dict() ? call.with("function", function) : function;
}

List tool_calls_of(const Value& message) {
  const Value calls = message.get("tool_calls");
  return calls.is_list() ? calls.list() : List();
}

}  // namespace lathe
