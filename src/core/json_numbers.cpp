#include "core/json_numbers.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <utility>
#include <vector>

#include "core/json.h"
#include "core/json_checks.h"

namespace lathe {
namespace {

struct OddNumber {
  int64_t index = 0;  // among all the numbers of the text
  std::string_view text;
  bool stops_parser = false;
};

// Empty unless all of `word` is a number. One that a double cannot hold is infinite or zero.
std::optional<double> value_of_word(std::string_view word) {
  double value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (end != word.data() + word.size() || error == std::errc::invalid_argument) return {};
  if (error == std::errc()) return value;
  const std::string_view mantissa = word.substr(0, word.find_first_of("eE"));
  const auto digits_before = [&](size_t at) { return static_cast<double>(std::min(at, mantissa.size())); };
  const std::string exponent(word.substr(std::min(mantissa.size() + 1, word.size())));
  const bool is_tiny = digits_before(mantissa.find('.')) + std::strtod(exponent.c_str(), nullptr) <
                       digits_before(mantissa.find_first_of("123456789"));
  return std::copysign(is_tiny ? 0 : std::numeric_limits<double>::infinity(), word[0] == '-' ? -1 : 1);
}

// Of a word that from_chars() takes whole. That also allows 01, .5, 1. and inf, which JSON does not.
bool is_well_formed(std::string_view word) {
  word.remove_prefix(word.starts_with('-'));
  const auto is_digit_at = [&](size_t at) { return at < word.size() && word[at] >= '0' && word[at] <= '9'; };
  const size_t point = word.find('.');
  return is_digit_at(0) && !(word[0] == '0' && is_digit_at(1)) &&
         (point == word.npos || is_digit_at(point + 1));
}

template <class Integer>
bool fits_in(std::string_view word) {
  Integer value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  return error == std::errc() && end == word.data() + word.size();
}

std::vector<OddNumber> find_odd_numbers(std::string_view text) {
  std::vector<OddNumber> odd;
  int64_t index = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\';
    } else if ((c >= '0' && c <= '9') || c == '-' || c == 'N' || c == 'I') {
      const std::string_view word = text.substr(i, text.find_first_of(",]} \t\r\n\"", i) - i);
      if (word == "NaN" || word == "Infinity" || word == "-Infinity") {
        odd.push_back({index, word, true});
      } else if (word == "-0" || !(fits_in<int64_t>(word) || fits_in<uint64_t>(word))) {
        const std::optional<double> value = value_of_word(word);
        if (value && to_line(*value) != word)
          odd.push_back({index, word, std::isinf(*value) && is_well_formed(word)});
      }
      ++index;
      i += word.size() - 1;
    }
  }
  return odd;
}

// Takes the parser's events, and puts each odd number in the place of what the parser made of it.
class ValueBuilder {
 public:
  explicit ValueBuilder(const std::vector<OddNumber>& odd) : odd_(odd) {}

  Json take() { return std::move(root_); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add_number(value); }
  bool number_unsigned(uint64_t value) { return add_number(value); }
  bool number_float(double value, const std::string& /*text*/) { return add_number(value); }
  bool binary(Json::binary_t& /*value*/) { return false; }
  bool string(std::string& value) {
    // The parser reuses its buffer for short texts, and a long one is not worth a second copy.
    constexpr size_t kLong = 64 << 10;
    return value.size() < kLong ? add(value) : add(std::move(value));
  }
  bool key(std::string& name) {
    member_ = &(*open_.back())[name];
    return true;
  }
  bool start_object(size_t /*size*/) { return open(Json::object()); }
  bool start_array(size_t /*size*/) { return open(Json::array()); }
  bool end_object() { return end_array(); }
  bool end_array() {
    open_.pop_back();
    return true;
  }
  template <class Fault>
  bool parse_error(size_t /*at*/, const std::string& /*token*/, const Fault& fault) {
    throw fault;
  }

 private:
  Json& next_place() {
    return open_.empty() ? root_ : open_.back()->is_array() ? open_.back()->emplace_back() : *member_;
  }
  bool add(Json value) {
    next_place() = std::move(value);
    return true;
  }
  bool open(Json value) {
    open_.push_back(&(next_place() = std::move(value)));
    return true;
  }
  bool add_number(Json value) {
    const int64_t index = numbers_++;
    if (used_ == odd_.size() || odd_[used_].index != index) return add(std::move(value));
    const std::string_view text = odd_[used_++].text;
    return add(text == "NaN" ? Json() : Json::binary(std::vector<uint8_t>(text.begin(), text.end())));
  }

  const std::vector<OddNumber>& odd_;
  size_t used_ = 0;
  int64_t numbers_ = 0;
  Json root_;
  std::vector<Json*> open_;
  Json* member_ = nullptr;
};

}  // namespace

Json parse_json_keeping_digits(std::string_view text, const std::string& file, int64_t first_line) {
  check_json_extent(text, file, first_line);
  const std::vector<OddNumber> odd = find_odd_numbers(text);
  // A zero of the same length stands in for what the parser would refuse, so that errors keep their places.
  std::string patched;
  for (const OddNumber& number : odd) {
    if (!number.stops_parser) continue;
    if (patched.empty()) patched = text;
    const size_t at = number.text.data() - text.data();
    patched.replace(at, number.text.size(), number.text.size(), ' ')[at] = '0';
  }
  if (!patched.empty()) text = patched;
  ValueBuilder builder(odd);
  try {
    Json::sax_parse(text, &builder);
  } catch (const Json::exception& error) {
    refuse_json(error, text, file, first_line);
  }
  return builder.take();
}

std::optional<double> number_in(const Json& value) {
  if (value.is_number()) return value.get<double>();
  const std::optional<std::string_view> digits = kept_digits(value);
  return digits ? value_of_word(*digits) : std::nullopt;
}

std::optional<std::string_view> kept_digits(const Json& value) {
  if (!value.is_binary()) return {};
  const Json::binary_t& bytes = value.get_binary();
  return std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

}  // namespace lathe
