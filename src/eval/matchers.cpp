#include "eval/matchers.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <string>
#include <vector>

#include "chat/reasoning.h"
#include "core/ascii.h"
#include "text/utf8.h"

namespace lathe {
namespace {

constexpr std::string_view kDigits = "0123456789";

bool is_letter_or_digit(unsigned char c) { return std::isalnum(c) != 0; }

// Removes the digits that `text` starts with, and returns them.
std::string take_digits(std::string_view& text) {
  std::string digits(text.substr(0, text.find_first_not_of(kDigits)));
  text.remove_prefix(digits.size());
  return digits;
}

// Removes `mark` and the digits after it, if there are any, and returns the digits.
std::string take_digits_after(char mark, std::string_view& text) {
  if (text.size() < 2 || text[0] != mark || kDigits.find(text[1]) == kDigits.npos) return {};
  text.remove_prefix(1);
  return take_digits(text);
}

// Removes a number without a sign, such as 1,234.5 or .5, from the start of `text`.
long double take_decimal(std::string_view& text) {
  std::string digits = take_digits(text);
  // Any other comma parts two numbers.
  for (std::string_view rest = text; take_digits_after(',', rest).size() == 3; text = rest)
    digits += text.substr(1, 3);
  digits += "." + take_digits_after('.', text);
  return parse_number<long double>("0" + digits).value_or(NAN);
}

// The hyphen of "10-5" or "COVID-19" is no sign.
bool ends_in_minus(std::string_view before) {
  if (before.ends_with('$')) before.remove_suffix(1);
  if (!before.ends_with('-')) return false;
  before.remove_suffix(1);
  return before.empty() || !(is_letter_or_digit(before.back()) || before.back() == ')');
}

std::vector<long double> numbers_in(std::string_view text) {
  std::vector<long double> numbers;
  for (size_t at = 0; (at = text.find_first_of(kDigits, at)) != text.npos;) {
    // A point begins the number, unless it ends a sentence or an ellipsis.
    if (at > 0 && text[at - 1] == '.' &&
        (at == 1 || std::string_view(" \n$-=({").find(text[at - 2]) != text.npos))
      --at;
    std::string_view rest = text.substr(at);
    long double number = take_decimal(rest);
    if (const std::string below = take_digits_after('/', rest); !below.empty())
      number /= parse_number<long double>(below).value_or(NAN);
    numbers.push_back(ends_in_minus(text.substr(0, at)) ? -number : number);
    at = text.size() - rest.size();
  }
  return numbers;
}

// The first, because a base model goes on to make up more questions. With a word, the line is a Markdown
// heading.
std::optional<long double> number_after_hashes(std::string_view text) {
  for (size_t at = 0; (at = text.find("####", at)) != text.npos; at += 4) {
    const std::string_view line = text.substr(at, text.find('\n', at) - at);
    const std::vector<long double> numbers = numbers_in(line);
    if (numbers.size() == 1 &&
        std::none_of(line.begin(), line.end(), [](unsigned char c) { return std::isalpha(c); }))
      return numbers[0];
  }
  return {};
}

// `text` follows the opening brace.
std::optional<long double> number_in_box(std::string_view text) {
  size_t end = 0;
  for (int depth = 1; end < text.size(); ++end) {
    depth += (text[end] == '{') - (text[end] == '}');
    if (depth == 0) break;
  }
  const std::string_view box = text.substr(0, end);
  const std::vector<long double> numbers = numbers_in(box);
  if (numbers.size() == 2 && box.find("frac{") != box.npos)
    return (trimmed(box).starts_with('-') ? -numbers[0] : numbers[0]) / numbers[1];
  return numbers.size() == 1 ? std::optional(numbers[0]) : std::nullopt;
}

}  // namespace

bool matches_exactly(std::string_view answer, std::string_view reference) {
  return trimmed(without_reasoning(answer)) == trimmed(without_reasoning(reference));
}

std::optional<long double> final_number(std::string_view answer) {
  constexpr std::string_view kBox = "\\boxed{";
  std::string text = without_reasoning(answer);
  if (trimmed(text).starts_with(kThinkOpen)) return {};  // it was cut before its answer
  // Unicode's minus sign, and LaTeX's commas and dollars.
  for (const auto& [from, to] : {std::pair{"\u2212", "-"}, {"{,}", ","}, {",\\!", ","}, {"\\$", "$"}})
    text = replace_all(text, from, to);
  if (const std::optional<long double> marked = number_after_hashes(text)) return marked;
  if (const size_t box = text.rfind(kBox); box != text.npos)
    return number_in_box(std::string_view(text).substr(box + kBox.size()));
  const std::vector<long double> numbers = numbers_in(text);
  // Alone, "12,5" may be a list or have a decimal comma. It is not 5.
  const bool is_ambiguous = numbers.size() > 1 && text.find_first_not_of("0123456789,.-$# \n") == text.npos &&
                            text.find(',') != text.npos;
  return numbers.empty() || is_ambiguous ? std::nullopt : std::optional(numbers.back());
}

bool matches_number(std::string_view answer, std::string_view reference) {
  const std::optional<long double> number = final_number(answer);
  return number && number == final_number(reference);
}

}  // namespace lathe
