#include "data/examples/unused_keys.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/ascii.h"
#include "core/json.h"
#include "core/progress.h"
#include "formats/fields.h"
#include "text/utf8.h"

namespace lathe {
namespace {

constexpr size_t kMostKeys = 100;  // more are data, and not names

bool holds_used(const Json& value, std::span<const Json* const> used) {
  if (std::find(used.begin(), used.end(), &value) != used.end()) return true;
  return value.is_structured() &&
         std::any_of(value.begin(), value.end(), [&](const Json& item) { return holds_used(item, used); });
}

void add_unused(const Json& parent, const std::string& prefix, std::span<const Json* const> used,
                std::vector<std::string>& paths) {
  for (const auto& [key, value] : parent.items()) {
    if (is_blank(value) || std::find(used.begin(), used.end(), &value) != used.end()) continue;
    if (holds_used(value, used)) {
      add_unused(value, prefix + key + ".", used, paths);
    } else if (paths.size() < kMostKeys) {
      paths.push_back(prefix + key);
    }
  }
}

std::string shell_word(const std::string& key) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '.' || c == '-';
  };
  return std::all_of(key.begin(), key.end(), is_plain) ? key : "'" + replace_all(key, "'", "'\\''") + "'";
}

// For a key whose name says what it holds. Empty for any other.
std::string advice_by_name(const std::string& key, const RowShape& shape) {
  const std::string plain = plain_name(std::string_view(key).substr(key.rfind('.') + 1));
  const auto pass = [&](const char* purpose, const char* flag) {
    return fmt::format("{}, pass {} {}.", purpose, flag, shell_word(key));
  };
  if (is_one_of(plain, {"weight", "weights", "sampleweight", "lossweight", "lossscale"}))
    return pass("To weight each row's loss by it", "--weight-key");
  if (shape.kind == "text") return "";
  // Added to the prompt, these would give the answer away.
  const bool is_preference = !shape.rival.empty() || !shape.label.empty();
  const bool is_rejected = is_one_of(plain, {"rejected", "nonpreferredoutput", "rejectedresponse"});
  if (is_preference && (is_rejected || is_one_of(plain, {"chosen", "text", "label", "messages"})))
    return "The answers are read from other keys.";
  if (is_rejected) return "Only one answer is trained. To learn from both, use `lathe dpo`.";
  if (plain == "chosen" && !shape.is_chat()) return pass("To train on it as the answer", "--completion-key");
  if (plain == "chosen" || plain == "text")
    return pass("To train on it alone, without other key flags", "--text-key");
  if (plain == "label") return pass("If 0 or false marks an answer not to train", "--weight-key");
  if (is_one_of(plain, {"system", "systemprompt", "systemmessage"}))
    return pass("To make it the system message", "--system-key");
  if (is_one_of(plain, {"input", "context"})) return pass("To add it to the prompt", "--input-key");
  if (plain == "history") return pass("To put those turns before the prompt", "--history-key");
  if (is_one_of(plain,
                {"reasoning", "reasoningcontent", "thinking", "thought", "cot", "complexcot", "rationale"}))
    return is_preference ? "To train it, put it in the answer that it leads to."
                         : pass("To train it as the answer's reasoning", "--reasoning-key");
  return "";
}

// The flags are shown for the key that looks most like an answer.
std::string general_advice(const std::vector<std::string>& keys, const RowShape& shape, bool is_pretraining) {
  const auto rank = [](const std::string& key) {
    const std::string plain = plain_name(key);
    if (is_one_of(plain,
                  {"label", "labeltext", "category", "class", "intent", "target", "sentiment", "summary"}))
      return 0;
    return plain.ends_with("id") || is_one_of(plain, {"idx", "index", "url", "source"}) ? 2 : 1;
  };
  const std::string key = shell_word(*std::min_element(
      keys.begin(), keys.end(), [&](const auto& a, const auto& b) { return rank(a) < rank(b); }));
  const char* it = keys.size() == 1 ? "it" : "one";
  if (is_pretraining)
    return fmt::format("To train on {} in place of \"{}\", pass --text-key {}.", it, shape.first, key);
  if (shape.kind == "text" && !shape.rival.empty())
    return fmt::format("If {} holds the prompt, pass --prompt-key {}.", it, key);
  if (shape.kind == "text") {
    return fmt::format("To train on {} as the answer, pass --prompt-key {} --completion-key {}{}.", it,
                       shell_word(shape.first), key,
                       shape.named.text.empty() ? "" : " in place of --text-key");
  }
  return fmt::format("If the model should see {} in the prompt, pass --input-key {}.", it, key);
}

}  // namespace

std::vector<std::string> unused_keys_of(const Json& row, std::span<const Json* const> used) {
  std::vector<std::string> paths;
  add_unused(row, "", used, paths);
  return paths;
}

void UnusedKeys::add(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) {
    if (keys_.size() < kMostKeys && std::find(keys_.begin(), keys_.end(), key) == keys_.end())
      keys_.push_back(key);
  }
}

void UnusedKeys::warn_of(const std::string& file, const RowShape& shape, bool is_pretraining) {
  std::vector<std::string> others, quoted;
  for (; named_ < keys_.size(); ++named_) {
    const std::string& key = keys_[named_];
    if (const std::string advice = is_pretraining ? "" : advice_by_name(key, shape); !advice.empty()) {
      warn(fmt::format("{}: the key {:.80} is not used. {}", file, to_line(key), advice));
    } else {
      others.push_back(key);
      quoted.push_back(fmt::format("{:.80}", to_line(key)));
    }
  }
  if (others.empty()) return;
  warn(fmt::format("{}: the {} {}{} {} not used. {}", file, others.size() == 1 ? "key" : "keys",
                   fmt::join(quoted, ", "), keys_.size() == kMostKeys ? " and perhaps more" : "",
                   others.size() == 1 ? "is" : "are", general_advice(others, shape, is_pretraining)));
}

}  // namespace lathe
