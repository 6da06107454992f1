#include "chat/answer_frame.h"

#include <algorithm>

#include "core/error.h"
#include "text/utf8.h"

namespace lathe {
namespace {

using jinja::Value;

// The marker, such as <|im_end|> or [/INST], that starts at `begin`; empty if none does.
std::string_view marker_at(std::string_view text, size_t begin) {
  if (begin >= text.size() || (text[begin] != '<' && text[begin] != '[')) return {};
  const size_t last = text.find_first_of(text[begin] == '<' ? "<> \n" : "[] \n", begin + 1);
  const bool closed = last != text.npos && (text[last] == '>' || text[last] == ']');
  return closed ? text.substr(begin, last + 1 - begin) : std::string_view();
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

}  // namespace

size_t common_prefix(std::string_view a, std::string_view b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

size_t agreement(std::string_view expected, std::string_view text) {
  size_t size = common_prefix(expected, text);
  if (size == expected.size()) return size;
  const size_t opening = expected.substr(0, size).find_last_of("<[");
  if (opening != expected.npos && opening + marker_at(expected, opening).size() > size) return opening;
  while (size > 0 && is_continuation_byte(expected[size])) --size;
  return size;
}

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
    frame.closing = tail.substr(0, closing);
    frame.trailer = tail.substr(closing);
    const std::string_view inner = trim_start(inner_tail, is_white_space);
    frame.is_late = closing == 0 && !eos_token.empty() && inner.starts_with(eos_token);
    if (frame.is_late) frame.closing = inner_tail.substr(0, inner_tail.size() - inner.size()) + eos_token;
  } catch (const InputError&) {
    // A template may refuse this minimal chat. If it refuses real chats too, the error is reported then.
  }
  return frame;
}

}  // namespace lathe
