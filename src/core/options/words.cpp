#include "core/options/words.h"

#include <algorithm>
#include <charconv>
#include <numeric>
#include <utility>

#include "core/error.h"

namespace lathe {
namespace {

template <class T>
T parse_number(const std::string& name, const std::string& text, Range range) {
  T value{};
  const char* end = text.data() + text.size();
  const std::from_chars_result parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec != std::errc{} || parsed.ptr != end)
    fail_input("{} {}: expected a {}number.", name, text, std::is_integral_v<T> ? "whole " : "");
  const auto number = static_cast<double>(value);
  if (!(number >= range.least))
    fail_input("{} {}: expected {}.", name, text,
               range.least == kAboveZero.least ? "more than 0" : fmt::format("at least {}", range.least));
  if (number > range.most)
    fail_input("{} {}: expected {}.", name, text,
               range.most == kBelowOne.most ? "less than 1" : fmt::format("at most {}", range.most));
  return value;
}

size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      diagonal =
          std::exchange(row[j + 1], std::min({row[j] + 1, row[j + 1] + 1, diagonal + (letter != b[j])}));
    }
  }
  return row.back();
}

}  // namespace

int64_t parse_whole(const std::string& name, const std::string& text, Range range) {
  return parse_number<int64_t>(name, text, range);
}

uint64_t parse_unsigned(const std::string& name, const std::string& text) {
  return parse_number<uint64_t>(name, text, {0, 0x1p64});
}

double parse_real(const std::string& name, const std::string& text, Range range) {
  return parse_number<double>(name, text, range);
}

std::string suggestion(const std::string& typed, const std::vector<std::string>& known) {
  std::string best;
  size_t least = std::max<size_t>(typed.size() / 3, 2) + 1;
  for (const std::string& name : known) {
    // "--batch-size" is nearer to "--batch" than its length suggests.
    const bool contains =
        std::min(typed.size(), name.size()) > 4 && (typed.starts_with(name) || name.starts_with(typed));
    const size_t distance = std::min<size_t>(edit_distance(typed, name), contains ? 2 : SIZE_MAX);
    if (distance >= least) continue;
    least = distance;
    best = name;
  }
  return best.empty() ? "" : fmt::format(" Did you mean {}?", best);
}

}  // namespace lathe
