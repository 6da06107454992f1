#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/builtins/strings.h"
#include "text/jinja/print.h"
#include "text/jinja/steps.h"

namespace lathe::jinja {
namespace {

using Flavor = Value::Flavor;

void check_overflow(bool overflowed) {
  if (overflowed) fail_input("an integer has grown past 64 bits");
}

int64_t integer_power(int64_t base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) check_overflow(__builtin_mul_overflow(result, base, &result));
    if (exponent > 1) check_overflow(__builtin_mul_overflow(base, base, &base));
  }
  return result;
}

int64_t integer_arithmetic(Operator op, int64_t a, int64_t b) {
  int64_t result = 0;
  switch (op) {
    case Operator::add: check_overflow(__builtin_add_overflow(a, b, &result)); return result;
    case Operator::subtract: check_overflow(__builtin_sub_overflow(a, b, &result)); return result;
    case Operator::multiply: check_overflow(__builtin_mul_overflow(a, b, &result)); return result;
    case Operator::power: return integer_power(a, b);
    default: break;
  }
  check_overflow(a == INT64_MIN && b == -1);
  const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);  // Python rounds quotients down
  return op == Operator::modulo ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  const double a = left.number();
  const double b = right.number();
  if (b == 0 && (op == Operator::divide || op == Operator::floor_divide || op == Operator::modulo))
    fail_input("division by zero");
  if (left.is_integer() && right.is_integer() && op != Operator::divide && (op != Operator::power || b >= 0))
    return integer_arithmetic(op, left.integer(), right.integer());
  switch (op) {
    case Operator::add: return a + b;
    case Operator::subtract: return a - b;
    case Operator::multiply: return a * b;
    case Operator::divide: return a / b;
    case Operator::power: return std::pow(a, b);
    default: break;
  }
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return op == Operator::modulo ? remainder : std::round((a - remainder) / b);
}

Value add(const Value& a, const Value& b) {
  if (a.is_string()) {
    if (!b.is_string()) b.fail_expected("a string to add to a string");
    if (a.flavor() == Flavor::markup || b.flavor() == Flavor::markup)
      return {to_html(a) + to_html(b), Flavor::markup};
    return a.string() + b.string();
  }
  if (!a.is_list()) return arithmetic(Operator::add, a, b);
  List items = a.list();
  items.insert(items.end(), b.list().begin(), b.list().end());
  return Value(std::move(items), a.flavor());
}

template <class Sequence>
Sequence repeated(const Sequence& part, int64_t times, size_t limit) {
  Sequence whole;
  if (part.empty()) return whole;
  if (times > static_cast<int64_t>(limit / part.size()))
    fail_input("a repetition {} times over is too large", times);
  spend(std::max<int64_t>(times, 0) / 2);
  for (int64_t i = 0; i < times; ++i) whole.insert(whole.end(), part.begin(), part.end());
  return whole;
}

Value multiply(const Value& a, const Value& b) {
  if (a.is_string()) return repeated(a.string(), b.integer(), kMaxTextBytes);
  if (a.is_list()) return Value(repeated(a.list(), b.integer(), kMaxItems), a.flavor());
  return b.is_string() || b.is_list() ? multiply(b, a) : arithmetic(Operator::multiply, a, b);
}

bool contains(const Value& whole, const Value& part) {
  if (whole.is_dict()) return whole.has_key(part);
  spend(whole.shallow_cost());
  if (whole.is_string()) {
    spend_on_search(whole.string(), part.string());
    return whole.string().find(part.string()) != std::string::npos;
  }
  if (!whole.is_defined()) return false;
  const List& items = whole.list();
  return std::find(items.begin(), items.end(), part) != items.end();
}

Value item(const Value& value, const Value& key) {
  if (value.is_dict()) return value.get(key);
  if (!key.is_integer() || (!value.is_list() && !value.is_string())) return Value::undefined(key);
  const int64_t size = length(value);
  const int64_t index = key.integer() < 0 ? key.integer() + size : key.integer();
  if (index < 0 || index >= size) return {};
  return value.is_list() ? value.list()[index] : Value(characters(value.string(), index, index + 1));
}

}  // namespace

Value apply(Operator op, const Value& a, const Value& b) {
  switch (op) {
    case Operator::add: return add(a, b);
    case Operator::multiply: return multiply(a, b);
    case Operator::modulo:
      if (a.is_string()) return percent_format(a.string(), b.flavor() == Flavor::tuple ? b.list() : List{b});
      return arithmetic(op, a, b);
    case Operator::concatenate: return to_text(a) + to_text(b);
    case Operator::equal: return a == b;
    case Operator::not_equal: return a != b;
    case Operator::less: return less(a, b);
    case Operator::less_equal: return less(a, b) || a == b;
    case Operator::greater: return less(b, a);
    case Operator::greater_equal: return less(b, a) || a == b;
    case Operator::in: return contains(b, a);
    case Operator::not_in: return !contains(b, a);
    default: return arithmetic(op, a, b);
  }
}

bool less(const Value& a, const Value& b) {
  spend(std::min(a.shallow_cost(), b.shallow_cost()));
  if (a.is_string()) return a.string() < b.string();
  if (a.is_integer() && b.is_integer()) return a.integer() < b.integer();
  if (!a.is_list()) return a.number() < b.number();
  const auto [x, y] = std::mismatch(a.list().begin(), a.list().end(), b.list().begin(), b.list().end());
  return y != b.list().end() && (x == a.list().end() || less(*x, *y));
}

Value truncated(const Value& number) {
  if (number.is_integer()) return number.integer();
  check_overflow(!(std::abs(number.number()) < 0x1p63));
  return static_cast<int64_t>(number.number());
}

Value iterated(const Value& value) {
  if (value.is_list()) return value;
  if (value.is_dict()) return Value(value.keys());
  if (value.is_string()) return Value(split_characters(value.string()));
  if (value.is_defined()) value.fail_expected("a list, dict or string");
  return Value(List());
}

int64_t length(const Value& value) {
  if (!value.is_string()) return std::ssize(value.is_dict() ? value.keys() : iterated(value).list());
  spend(value.shallow_cost());
  return count_characters(value.string());
}

Value attribute(const Value& value, const Value& name) {
  if (!value.is_defined()) value.fail_expected("a value with attributes");
  if (value.kind() == Value::Kind::object) return value.object().attribute(name);
  Value method = find_method(value, name.string());
  return method.is_defined() ? method : value.get(name);
}

Value subscript(const Value& value, const Value& key) {
  if (!value.is_defined()) value.fail_expected("a value with items");
  Value found = item(value, key);
  return found.is_defined() || !key.is_string() ? found : attribute(value, key);
}

Value slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!value.is_string() && !value.is_list()) value.fail_expected("a list or string to slice");
  const int64_t size = length(value);
  const int64_t stride = step.is_absent() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) fail_input("a slice's step cannot be zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = lowest + size;
  const auto bound = [&](const Value& given, int64_t otherwise) {
    if (given.is_absent()) return otherwise;
    return std::clamp(given.integer() < 0 ? given.integer() + size : given.integer(), lowest, highest);
  };
  const int64_t first = bound(start, stride > 0 ? lowest : highest);
  const int64_t last = bound(stop, stride > 0 ? highest : lowest);
  if (value.is_string() && stride == 1) return characters(value.string(), first, std::max(first, last));
  const Value all = iterated(value);
  List items;
  for (int64_t i = first; stride > 0 ? i < last : i > last; i += stride) items.push_back(all.list()[i]);
  return value.is_string() ? Value(join(items, "")) : Value(std::move(items), value.flavor());
}

}  // namespace lathe::jinja
