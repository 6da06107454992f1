#include "chat/answer.h"

#include <optional>

#include "chat/reasoning.h"
#include "core/ascii.h"
#include "core/error.h"
#include "text/utf8.h"

namespace lathe {
namespace {

using jinja::List;
using jinja::Value;

bool holds(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

// The message keeps the text alive.
const std::string& text_at(const Value& message, const char* key) {
  static const std::string kEmpty;
  const Value value = message.get(key);
  return value.is_string() ? value.string() : kEmpty;
}

[[noreturn]] void refuse_unclear_turn() {
  fail_input(
      "cannot tell which text the template writes for it. Use a template that renders each turn in order, or "
      "give one with --prompt-style.");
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

// A message as the template writes it when it is the last.
struct Turn {
  std::string text, trailer;
  std::string unshown;  // the end of the prompt, which the finished turn leaves out: "<think>\n", say

  bool follows_prompt() const { return trimmed(unshown).empty(); }
};

class AnswerWriter {
 public:
  AnswerWriter(const List& before, const RenderChat& render, const AnswerFrame& frame)
      : before_(before), render_(render), frame_(frame) {}

  Answer write(const Value& message) {
    prompt_ = before_.empty() ? first_prompt(message) : render_(before_, true);
    const std::string &content = text_at(message, "content"), &field = text_at(message, "reasoning_content");
    const auto inside = field.empty() ? split_reasoning(content, opens_reasoning(prompt_)) : std::nullopt;
    Turn turn;
    if (inside) {
      turn = with_inline_thought(message, *inside);
    } else {
      turn = trimmed(field).empty() ? without_thought(message) : with_field_thought(message, field);
    }
    // Some prompts close a thought in another way than finished turns do.
    if (trimmed(prompt_).ends_with(kThinkClose) && turn.text.starts_with(kThinkClose) &&
        !content.starts_with(kThinkClose))
      turn.text.erase(0, kThinkClose.size());
    check_calls(message, turn);
    if (frame_.is_late && !turn.text.ends_with(frame_.closing)) turn = {turn.text + frame_.closing};
    if (turn.text.empty()) refuse_unclear_turn();
    return {std::move(prompt_), std::move(turn.text), std::move(turn.trailer), gaps_};
  }

 private:
  std::string render_with(List messages, const Value& last) const {
    messages.push_back(last);
    return render_(messages, false);
  }

  // Few templates can render an empty chat. Searching for the header is safe here, because no earlier message
  // could quote it.
  std::string first_prompt(const Value& message) const {
    const std::string text = render_({message}, false);
    const size_t at = frame_.header.empty() ? text.npos : text.find(frame_.header);
    if (at > common_prefix(text, render_({altered_message(message)}, false))) refuse_unclear_turn();
    return text.substr(0, at + frame_.header.size());
  }

  // Most templates only append, so the prompt is a prefix of the chat with its answer. Others, such as
  // Mistral's, move text about. The two are then lined up where a change to the previous message first shows.
  std::pair<size_t, size_t> line_up(const std::string& chat, const Value& message) const {
    const size_t agreed = agreement(prompt_, chat);
    if (agreed == prompt_.size() || prompt_.size() - agreed < frame_.header.size()) return {agreed, agreed};
    // After a tool's result, Gemma 4's prompt has no header, and opens a thought that this answer may lack.
    if (render_with(before_, with_thought(message, kProbe)).starts_with(prompt_)) return {agreed, agreed};
    if (before_.empty()) refuse_unclear_turn();
    List changed = before_;
    changed.back() = altered_message(changed.back());
    const std::string other_prompt = render_(changed, true), other_chat = render_with(changed, message);
    if (other_prompt == prompt_ || other_chat == chat) refuse_unclear_turn();
    const size_t in_prompt = common_prefix(prompt_, other_prompt), in_chat = common_prefix(chat, other_chat);
    const size_t more =
        agreement(std::string_view(prompt_).substr(in_prompt), std::string_view(chat).substr(in_chat));
    if (prompt_.size() - in_prompt - more > frame_.header.size()) refuse_unclear_turn();
    return {in_prompt + more, in_chat + more};
  }

  Turn rendered(const Value& message) const {
    std::string chat = render_with(before_, message);
    const auto [in_prompt, begin] = line_up(chat, message);
    std::string_view text = std::string_view(chat).substr(begin);
    if (text.ends_with(frame_.trailer)) text.remove_suffix(frame_.trailer.size());
    text = trim_end(text, is_white_space);
    std::string trailer = chat.substr(begin + text.size());
    chat.resize(begin + text.size());
    return {std::move(chat.erase(0, begin)), std::move(trailer), prompt_.substr(in_prompt)};
  }

  // With all of its content, although the template may cut that at </think>, or drop it beside a call.
  Turn whole(const Value& message) {
    const std::string& content = text_at(message, "content");
    Turn turn = rendered(message);
    if (trimmed(content).empty()) return turn;
    const bool has_calls = !tool_calls_of(message).empty();
    const bool is_shown = holds(turn.text, trim_start(trim_end(content, is_white_space), is_white_space));
    if (is_shown && turn.unshown.empty() && !has_calls) return turn;

    Turn probed = rendered(message.with("content", kProbe));
    const size_t place = probed.text.find(kProbe);
    if (place == std::string::npos) {
      if (!has_calls) refuse_unclear_turn();
      gaps_.text_beside_calls = true;
      turn.text.insert(0, content + "\n");
      return turn;
    }
    if (turn.unshown == probed.unshown && (is_shown || shows_both_ends(message, content))) return turn;
    probed.text.replace(place, std::string_view(kProbe).size(), content);
    return probed;
  }

  // Tells a template that escapes the content from one that cuts it.
  bool shows_both_ends(const Value& message, const std::string& content) const {
    const std::string text = rendered(message.with("content", kProbe + content + kProbe)).text;
    return text.find(kProbe) != text.rfind(kProbe);
  }

  // The turn with the probe for a thought, if the template has a place for one.
  std::optional<Turn> probe_reasoning(const Value& message) const {
    Turn probed = rendered(with_thought(message, kProbe));
    return holds(probed.text, kProbe) ? std::optional(std::move(probed)) : std::nullopt;
  }

  // If the prompt has opened a thought, the answer has to close it.
  Turn without_thought(const Value& message) {
    Turn turn = whole(message);
    const std::string_view start = trim_start(turn.text, is_white_space);
    if (opens_reasoning(prompt_)) {
      const bool is_cut_short = trimmed(text_at(message, "content")).starts_with(kThinkOpen);
      if (!start.starts_with(kThinkClose) && !is_cut_short)
        turn.text.insert(0, fmt::format("{}{}\n\n", prompt_.ends_with('\n') ? "\n" : "", kThinkClose));
    } else if (turn.follows_prompt()) {
      return turn;
    } else if (const auto probed = probe_reasoning(message); probed && probed->follows_prompt()) {
      turn = whole(with_thought(message, kProbe));
      turn.text = replace_all(turn.text, kProbe, "", 1);
    }
    return turn;
  }

  // In the template's own form, if the prompt leaves room for that.
  std::optional<Turn> with_native_thought(const Value& bare, std::string_view thought) {
    const auto probed = probe_reasoning(bare);
    if (!probed) return {};
    gaps_.closed_reasoning = !probed->follows_prompt();
    if (gaps_.closed_reasoning) return {};
    return whole(with_thought(bare, thought));
  }

  // For a template that would drop or cut the thought. `block` is as in ReasonedText.
  Turn with_thought_as_text(const Value& bare, std::string_view block) {
    if (opens_reasoning(prompt_)) {
      Turn turn = whole(bare);
      const std::string_view rest = trim_start(turn.text, is_white_space);
      turn.text = rest.starts_with(kThinkClose)
                      ? fmt::format("{}{}", block.substr(0, block.find(kThinkClose)), rest)
                      : fmt::format("{}{}", block, turn.text);
      return turn;
    }
    gaps_.closed_reasoning |= trim_end(prompt_, is_white_space).ends_with(kThinkClose);
    const std::string opened = fmt::format("{}\n{}", kThinkOpen, block);
    // Some templates put the content after the calls, or leave it out.
    const bool has_calls = !tool_calls_of(bare).empty();
    Turn turn = whole(has_calls ? bare : bare.with("content", kProbe + text_at(bare, "content")));
    turn.text = has_calls ? opened + turn.text : replace_all(turn.text, kProbe, opened, 1);
    return turn;
  }

  Turn with_field_thought(const Value& message, const std::string& thought) {
    const Value bare = with_thought(message, {});
    if (auto turn = with_native_thought(bare, thought)) return std::move(*turn);
    Turn turn = with_thought_as_text(bare, fmt::format("{}\n{}\n\n", trimmed(thought), kThinkClose));
    gaps_.reasoning = !gaps_.closed_reasoning && !opens_reasoning(prompt_);
    return turn;
  }

  Turn with_inline_thought(const Value& message, const ReasonedText& parts) {
    const Value bare = message.with("content", parts.answer);
    if (parts.thought.empty() && probe_reasoning(bare)) return without_thought(bare);
    if (auto turn = with_native_thought(bare, parts.thought)) return std::move(*turn);
    const std::string& content = text_at(message, "content");
    // A template that shows the content as it is shows it so in later prompts too, and the chat stays whole.
    if (Turn turn = rendered(message);
        turn.unshown.empty() && !opens_reasoning(prompt_) && holds(turn.text, trimmed(content)))
      return turn;
    return with_thought_as_text(bare, parts.block);
  }

  void check_calls(const Value& message, const Turn& turn) const {
    const List calls = tool_calls_of(message);
    for (const Value& call : calls) {
      const Value name = function_of(call).get("name");
      // The last of several calls may have the name of an earlier one.
      const bool is_hidden = calls.size() > 1 && &call == &calls.back() &&
                             !holds(rendered(altered_message(message)).text, kProbe);
      if (name.is_string() && (is_hidden || !holds(turn.text, name.string()))) {
        fail_input(
            "the template leaves out the call to '{}'. Use a template that supports it, or give each call a "
            "message of its own.",
            name.string());
      }
    }
  }

  const List& before_;
  const RenderChat& render_;
  const AnswerFrame& frame_;
  std::string prompt_;
  AnswerGaps gaps_;
};

}  // namespace

Answer write_answer(const List& before, const Value& message, const RenderChat& render,
                    const AnswerFrame& frame) {
  return AnswerWriter(before, render, frame).write(message);
}

}  // namespace lathe
