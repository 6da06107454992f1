#include "chat/output/parser.h"

#include <algorithm>

#include "core/ascii.h"

namespace lathe {
namespace {

constexpr std::string_view kOutputSpaces = " \t\r\n";
// White space next to a marker is dropped, so it has to be held back. A longer run counts as text.
constexpr size_t kLongestHeldSpace = 256;
// Each attempt to read calls may scan the whole text. After this many, the rest is content.
constexpr int kMaxCallAttempts = 256;

size_t leading_space(std::string_view text) {
  text = text.substr(0, kLongestHeldSpace);
  return std::min(text.find_first_not_of(kOutputSpaces), text.size());
}

// Where the white space that ends at `end` begins.
size_t before_space(std::string_view text, size_t end) {
  const size_t least = end - std::min(end, kLongestHeldSpace);
  return least + (text.substr(least, end - least).find_last_not_of(kOutputSpaces) + 1);
}

// Where `marker` occurs, or else where the text's end could be the start of it.
size_t find_possible(std::string_view text, std::string_view marker) {
  if (const size_t at = text.find(marker); at != text.npos) return at;
  size_t length = std::min(marker.size(), text.size());
  while (!text.ends_with(marker.substr(0, length))) --length;
  return text.size() - length;
}

}  // namespace

ParsedOutput& ParsedOutput::operator+=(const ParsedOutput& more) {
  reasoning += more.reasoning;
  content += more.content;
  calls.insert(calls.end(), more.calls.begin(), more.calls.end());
  return *this;
}

OutputParser::OutputParser(std::shared_ptr<const OutputFormat> format, std::shared_ptr<const ToolUse> tools,
                           std::string_view prompt)
    : format_(std::move(format)),
      phase_(format_->opens_thought(prompt) ? Phase::thought_start : Phase::start) {
  if (tools && tools->choice != ToolChoice::none && !format_->calls.empty()) tools_ = std::move(tools);
}

ParsedOutput OutputParser::push(std::string_view chunk) {
  held_ += chunk;
  ParsedOutput parsed;
  while (advance(parsed)) {
  }
  return parsed;
}

ParsedOutput OutputParser::finish() {
  has_ended_ = true;
  ParsedOutput parsed = push("");
  if (phase_ == Phase::calls) {
    split_calls(parsed);
  } else {
    (phase_ == Phase::thought ? parsed.reasoning : parsed.content) += held_;
  }
  held_.clear();
  return parsed;
}

bool OutputParser::advance(ParsedOutput& parsed) {
  switch (phase_) {
    case Phase::start:
      return pass_opening(format_->thought_opening, Phase::thought_start, Phase::answer_start);
    case Phase::thought_start: return pass_all_of(kOutputSpaces, Phase::thought);
    case Phase::thought: return read_thought(parsed);
    case Phase::after_thought: return pass_all_of("\r\n", Phase::answer_start);
    case Phase::answer_start: return pass_opening(format_->content_opening, Phase::content, Phase::content);
    case Phase::content: return read_content(parsed);
    case Phase::calls: break;
  }
  return false;
}

bool OutputParser::pass_opening(std::string_view opening, Phase if_present, Phase if_absent) {
  const size_t space = leading_space(held_);
  const std::string_view text = std::string_view(held_).substr(space);
  const bool is_present = !opening.empty() && text.starts_with(opening);
  if (!is_present && opening.starts_with(text) && !has_ended_) return false;
  if (is_present) held_.erase(0, space + opening.size());
  phase_ = is_present ? if_present : if_absent;
  return true;
}

bool OutputParser::pass_all_of(std::string_view characters, Phase next) {
  held_.erase(0, held_.find_first_not_of(characters));
  if (!held_.empty()) phase_ = next;
  return !held_.empty();
}

bool OutputParser::read_thought(ParsedOutput& parsed) {
  const std::string& closing = format_->thought_closing;
  const size_t at = find_possible(held_, closing), ready = before_space(held_, at);
  const bool is_closed = at + closing.size() <= held_.size();
  parsed.reasoning.append(held_, 0, ready);
  held_.erase(0, is_closed ? at + closing.size() : ready);
  if (is_closed) phase_ = Phase::after_thought;
  return is_closed;
}

bool OutputParser::read_content(ParsedOutput& parsed) {
  size_t ready = held_.size();
  for (size_t i = 0; tools_ && i < format_->calls.size(); ++i) {
    const CallFormat& calls = format_->calls[i];
    const size_t at = find_possible(held_, calls.trigger);
    ready = std::min(ready, before_space(held_, at));
    if (at + calls.trigger.size() <= held_.size()) phase_ = Phase::calls;
    if (calls.is_bare() && !has_content_ && held_[leading_space(held_)] == '{') {
      phase_ = Phase::calls;
      ready = 0;
    }
  }
  has_content_ |= ready > 0;
  parsed.content.append(held_, 0, ready);
  held_.erase(0, ready);
  return false;
}

void OutputParser::split_calls(ParsedOutput& parsed) const {
  const std::string_view text = held_;
  size_t done = 0, from = 0;  // what has been given out; where to look for calls
  for (int attempt = 0; attempt < kMaxCallAttempts; ++attempt) {
    size_t at = text.npos;
    for (const CallFormat& calls : format_->calls) at = std::min(at, text.find(calls.trigger, from));
    if (attempt == 0 && !has_content_ && format_->calls[0].is_bare()) at = 0;
    if (at == text.npos) break;
    from = at + 1;
    for (const CallFormat& calls : format_->calls) {
      const auto read = read_calls(text.substr(at), calls, *tools_);
      if (!read) continue;
      parsed.content += text.substr(done, std::max(before_space(text, at), done) - done);
      parsed.calls.insert(parsed.calls.end(), read->calls.begin(), read->calls.end());
      done = from = at + read->size;
      break;
    }
  }
  if (parsed.calls.empty() || !trimmed(text.substr(done)).empty()) parsed.content += text.substr(done);
}

}  // namespace lathe
