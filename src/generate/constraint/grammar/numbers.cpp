#include "generate/constraint/grammar/numbers.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "generate/constraint/grammar/texts.h"
#include "generate/constraint/matcher/matcher.h"

namespace lathe::grammar {
namespace {

constexpr int64_t kMaxListedMultiples = 2000, kMaxModulus = 1000;
constexpr long double kLargestInteger = INT64_MAX, kLargestDecimal = 1e15L;

// A lower bound. An upper one is the lower bound of the negated numbers.
struct Bound {
  long double value = -HUGE_VALL;
  bool is_excluded = false;

  bool is_set() const { return std::isfinite(value); }
  long double first_integer() const { return is_excluded ? std::floor(value) + 1 : std::ceil(value); }
};

Bound bound_of(const Conjunction& schemas, const char* inclusive, const char* exclusive, int sign) {
  Bound bound;
  for (const bool is_excluded : {false, true}) {
    for (const Conjunction::Keyword& found : schemas.all(is_excluded ? exclusive : inclusive)) {
      const long double value = sign * schema::exact_number(*found.value);
      if (value >= bound.value) bound = {value, is_excluded};
    }
  }
  return bound;
}

Bound low_bound(const Conjunction& schemas) { return bound_of(schemas, "minimum", "exclusiveMinimum", 1); }
Bound negated_high_bound(const Conjunction& schemas) {
  return bound_of(schemas, "maximum", "exclusiveMaximum", -1);
}

std::optional<std::string> write_range(Ebnf& ebnf, const std::string& expression) {
  ebnf.spend(20);
  const Regex regex = parse_regex(expression, Anchoring::whole);
  return regex[0].empty() ? std::nullopt : std::optional(ebnf.rule(write_regex(ebnf, {}, regex)));
}

std::optional<std::string> write_integers(Ebnf& ebnf, const Bound& low, const Bound& high) {
  const long double least = low.first_integer(), most = -high.first_integer();
  if (least > std::min(most, kLargestInteger) || most < -kLargestInteger) return std::nullopt;
  const auto end = [](const Bound& bound, long double value) -> std::optional<int64_t> {
    if (!bound.is_set()) return std::nullopt;
    return static_cast<int64_t>(std::clamp(value, -kLargestInteger, kLargestInteger));
  };
  return write_range(ebnf, integer_regex(end(low, least), end(high, most)));
}

// A reader rounds six decimals of a large number, perhaps onto an excluded bound. So such a bound moves
// inwards.
Bound for_decimals(const Bound& bound) {
  if (!bound.is_set() || std::abs(bound.value) < 1e9L) return bound;
  return {std::max(bound.first_integer(), -kLargestDecimal), false};
}

// The digits that make a multiple of `step`, by a rule for each remainder.
std::string write_positive_multiples(Ebnf& ebnf, int64_t step) {
  std::vector<std::string> names(step);
  for (std::string& name : names) name = ebnf.new_name();
  const auto digits_after = [&](int64_t remainder, int first_digit) {
    std::string body;
    for (int digit = first_digit; digit < 10; ++digit)
      body += fmt::format("{}\"{}\" {}", body.empty() ? "" : " | ", digit,
                          names[(remainder * 10 + digit) % step]);
    ebnf.spend(10);
    return body;
  };
  for (int64_t remainder = 0; remainder < step; ++remainder)
    ebnf.define(names[remainder], (remainder == 0 ? "\"\" | " : "") + digits_after(remainder, 0));
  return ebnf.rule(digits_after(0, 1));
}

bool are_few_multiples(long double least, long double most, long double step) {
  return least >= -kLargestDecimal && most <= kLargestDecimal && most - least <= kMaxListedMultiples * step;
}

}  // namespace

std::optional<std::string> write_numbers(Ebnf& ebnf, const Conjunction& schemas, bool only_integers) {
  const Bound low = low_bound(schemas), high = negated_high_bound(schemas);
  if (!low.is_set() && !high.is_set()) {
    const std::string integer = R"("-"? ("0" | [1-9] [0-9]*))";
    return ebnf.rule(only_integers ? integer
                                   : integer + R"( ("." [0-9] [0-9]*)? ([eE] [+\-]? [0-9] [0-9]?)?)");
  }
  const Bound from = for_decimals(low), to = for_decimals(high);
  if (only_integers || std::max(from.value, to.value) > kLargestDecimal)
    return write_integers(ebnf, low, high);
  const auto end = [](const Bound& bound, int sign) {
    return bound.is_set() ? std::optional(static_cast<double>(sign * bound.value)) : std::nullopt;
  };
  return write_range(ebnf, decimal_regex(end(from, 1), end(to, -1), from.is_excluded, to.is_excluded));
}

bool can_write_multiples(const Conjunction& schemas, const Json& step) {
  const long double unit = schema::exact_number(step);
  const long double least = low_bound(schemas).first_integer(),
                    most = -negated_high_bound(schemas).first_integer();
  if (schema::type_of_value(step) != schema::kInteger || unit > kLargestDecimal) return false;
  return are_few_multiples(least, most, unit) ||
         (unit <= kMaxModulus && std::isinf(most) && (std::isinf(least) || (least >= 0 && least <= unit)));
}

std::optional<std::string> write_multiples(Ebnf& ebnf, const Conjunction& schemas, const Json& step) {
  const long double unit = schema::exact_number(step);
  const long double least = low_bound(schemas).first_integer(),
                    most = -negated_high_bound(schemas).first_integer();
  if (least > most) return std::nullopt;
  std::vector<std::string> options;
  if (are_few_multiples(least, most, unit)) {
    const auto last = static_cast<int64_t>(std::floor(most / unit));
    for (auto times = static_cast<int64_t>(std::ceil(least / unit)); times <= last; ++times)
      options.push_back(ebnf.literal(std::to_string(times * static_cast<int64_t>(unit))));
    return options.empty() ? std::nullopt : std::optional(ebnf.choice(options));
  }
  options.push_back(write_positive_multiples(ebnf, static_cast<int64_t>(unit)));
  if (least <= 0) options.push_back(ebnf.literal("0"));
  if (least < 0) options.push_back(sequence({ebnf.literal("-"), options[0]}));
  return ebnf.choice(options);
}

}  // namespace lathe::grammar
