#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "core/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/builtins/strings.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace lathe::jinja {
namespace {

using Self = const Value&;
using Args = const Arguments&;
using Flavor = Value::Flavor;

Value or_else(const Value& value, const Value& otherwise) { return value.is_defined() ? value : otherwise; }

Value as_string(Self self, Args) { return self.is_string() ? self : Value(to_text(self)); }

Value trimmed(Self self, Args args) {
  const Value text = as_string(self, args);
  return {std::string(strip(text.string(), args[0], Side::both)), text.flavor()};
}

template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  text = strip(text, {}, Side::both);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

std::optional<double> to_double(Self self) {
  if (self.is_string()) return parse_number<double>(self.string());
  return self.is_number() || !self.is_defined() ? std::optional(self.number()) : std::nullopt;
}

Value to_float(Self self, Args args) {
  const auto number = to_double(self);
  return number ? Value(*number) : or_else(args[0], 0.0);
}

Value to_int(Self self, Args args) {
  if (self.is_number()) return truncated(self);
  if (const auto exact = self.is_string() ? parse_number<int64_t>(self.string()) : std::nullopt)
    return *exact;
  const auto number = to_double(self);
  return number && std::isfinite(*number) ? truncated(*number) : or_else(args[0], int64_t{0});
}

Value rounded(Self self, Args args) {
  const int64_t digits = or_else(args[0], int64_t{0}).integer();
  if (digits < 0 || digits > 300) fail_input("rounding to {} digits is not supported", digits);
  // Printing rounds the exact binary value, as Python does.
  return self.is_integer() ? self
                           : Value(*parse_number<double>(fmt::format("{:.{}f}", self.number(), digits)));
}

std::string indentation(const Value& width) {
  return width.is_string() ? width.string() : apply(Operator::multiply, " ", width).string();
}

Value as_json(Self self, Args args) {
  JsonStyle style{.ensure_ascii = args[0].is_true(), .sort_keys = args[3].is_true()};
  if (!args[1].is_absent()) {
    style.indent = indentation(args[1]);
    style.item_separator = ",";
  }
  if (!args[2].is_absent()) {
    style.item_separator = subscript(args[2], int64_t{0}).string();
    style.key_separator = subscript(args[2], int64_t{1}).string();
  }
  return to_json(self, style);
}

Value indented(Self self, Args args) {
  const std::string margin = indentation(or_else(args[0], int64_t{4}));
  List lines = split_lines(self.string() + "\n");
  std::string text;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) text += '\n';
    if (i == 0 ? args[1].is_true() : lines[i].is_true() || args[2].is_true()) append_text(text, margin);
    text += lines[i].string();
  }
  return text;
}

template <Case wanted>
Value in_case(Self self, Args) {
  return change_case(to_text(self), wanted);
}

Value with_default(Self self, Args args) {
  return self.is_defined() && (self.is_true() || !args[1].is_true()) ? self : or_else(args[0], "");
}

Value size_of(Self self, Args) { return length(self); }
Value escaped(Self self, Args) { return {to_html(self), Flavor::markup}; }

// Follows a path such as "function.name" or "0". An absent path gives the item itself.
Value follow(Value item, const Value& path) {
  if (path.is_absent()) return item;
  if (!path.is_string()) return subscript(item, path);
  for (const Value& part : split(path.string(), ".", {}, Side::left)) {
    const auto index = parse_number<int64_t>(part.string());
    item = subscript(item, index ? Value(*index) : part);
  }
  return item;
}

List follow_all(Self self, const Value& path) {
  List items = iterated(self).list();
  for (Value& item : items) item = follow(item, path);
  return items;
}

Value sort_key(const Value& item, const Value& case_sensitive, const Value& path) {
  Value key = follow(item, path);
  return key.is_string() && !case_sensitive.is_true() ? Value(change_case(key.string(), Case::lower)) : key;
}

List sorted(List items, bool reverse, const Value& case_sensitive, const Value& path) {
  std::vector<std::pair<Value, Value>> keyed;
  keyed.reserve(items.size());
  for (const Value& item : items) keyed.emplace_back(sort_key(item, case_sensitive, path), item);
  std::stable_sort(keyed.begin(), keyed.end(), [&](const auto& a, const auto& b) {
    return a.first != b.first && (reverse ? less(b.first, a.first) : less(a.first, b.first));
  });
  for (size_t i = 0; i < items.size(); ++i) items[i] = keyed[i].second;
  return items;
}

Value sorted_entries(Self self, Args args) {
  return Value(sorted(entries(self), args[2].is_true(), args[0], int64_t{args[1] == "value"}));
}

template <bool largest>
Value extreme(Self self, Args args) {
  const List items = sorted(iterated(self).list(), largest, args[0], args[1]);
  return items.empty() ? Value() : items.front();
}

Value unique(Self self, Args args) {
  std::set<std::string> seen;
  List items;
  const Value all = iterated(self);
  for (const Value& item : all.list()) {
    if (seen.insert(to_repr(sort_key(item, args[0], args[1]))).second) items.push_back(item);
  }
  return Value(std::move(items), Flavor::generator);
}

Value reversed(Self self, Args) {
  if (self.is_string()) return slice(self, {}, {}, int64_t{-1});
  return Value(slice(iterated(self), {}, {}, int64_t{-1}).list(), Flavor::generator);
}

Value sum(Self self, Args args) {
  Value total = or_else(args[1], int64_t{0});
  for (const Value& item : follow_all(self, args[0])) total = apply(Operator::add, total, item);
  return total;
}

Arguments after(Args args, size_t skipped) {
  return {List(args.positional.begin() + static_cast<ptrdiff_t>(skipped), args.positional.end()), args.named};
}

// As in Jinja, the filters that map and select take any false value, such as none, for an empty list.
List items_or_nothing(Self self) { return self.is_true() ? iterated(self).list() : List(); }

Value mapped(Self self, Args args) {
  List items = items_or_nothing(self);
  if (args.positional.empty()) {
    Arguments options = args;
    options.bind("map", {"attribute", "default"});
    for (Value& item : items) item = or_else(follow(item, options[0]), options[1]);
  } else {
    // It would recurse once for each argument, unseen by the evaluator's limits.
    if (args[0] == "map") fail_input("mapping the filter 'map' is not supported");
    for (Value& item : items) item = filter_named(args[0].string())(item, after(args, 1));
  }
  return Value(std::move(items), Flavor::generator);
}

template <bool keep, bool by_attribute>
Value selected(Self self, Args args) {
  constexpr size_t kTest = by_attribute ? 1 : 0;
  List items = items_or_nothing(self);
  std::erase_if(items, [&](const Value& item) {
    Value subject = by_attribute ? follow(item, args[0]) : item;
    if (args[kTest].is_defined()) subject = test_named(args[kTest].string())(subject, after(args, kTest + 1));
    return subject.is_true() != keep;
  });
  return Value(std::move(items), Flavor::generator);
}

}  // namespace

const Builtin& filter_named(std::string_view name) {
  static const std::vector<Builtin> kFilters = {
      {"abs", {}, [](Self s, Args) { return s.number() < 0 ? apply(Operator::subtract, int64_t{0}, s) : s; }},
      {"capitalize", {}, in_case<Case::capitalized>},
      {"count", {}, size_of},
      {"d", {"default_value", "boolean"}, with_default},
      {"default", {"default_value", "boolean"}, with_default},
      {"dictsort", {"case_sensitive", "by", "reverse"}, sorted_entries},
      {"e", {}, escaped},
      {"escape", {}, escaped},
      {"first", {}, [](Self s, Args) { return subscript(s.is_string() ? s : iterated(s), int64_t{0}); }},
      {"float", {"default"}, to_float},
      {"format", {"*"}, [](Self s, Args a) -> Value { return percent_format(to_text(s), a.positional); }},
      {"indent", {"width", "first", "blank"}, indented},
      {"int", {"default"}, to_int},
      {"items",
       {},
       [](Self s, Args) { return Value(s.is_defined() ? entries(s) : List(), Flavor::generator); }},
      {"join",
       {"d", "attribute"},
       [](Self s, Args a) -> Value { return join(follow_all(s, a[1]), to_text(a[0])); }},
      {"last", {}, [](Self s, Args) { return subscript(s.is_string() ? s : iterated(s), int64_t{-1}); }},
      {"length", {}, size_of},
      {"list", {}, [](Self s, Args) { return Value(iterated(s).list()); }},
      {"lower", {}, in_case<Case::lower>},
      {"map", {"*"}, mapped},
      {"max", {"case_sensitive", "attribute"}, extreme<true>},
      {"min", {"case_sensitive", "attribute"}, extreme<false>},
      {"reject", {"*"}, selected<false, false>},
      {"rejectattr", {"*"}, selected<false, true>},
      {"replace",
       {"old", "new", "count"},
       [](Self s, Args a) -> Value { return replace(to_text(s), to_text(a[0]), to_text(a[1]), a[2]); }},
      {"reverse", {}, reversed},
      {"round", {"precision"}, rounded},
      {"safe", {}, [](Self s, Args) { return Value(to_text(s), Flavor::markup); }},
      {"select", {"*"}, selected<true, false>},
      {"selectattr", {"*"}, selected<true, true>},
      {"sort",
       {"reverse", "case_sensitive", "attribute"},
       [](Self s, Args a) { return Value(sorted(iterated(s).list(), a[0].is_true(), a[1], a[2])); }},
      {"string", {}, as_string},
      {"sum", {"attribute", "start"}, sum},
      {"title", {}, in_case<Case::title_filter>},
      {"tojson", {"ensure_ascii", "indent", "separators", "sort_keys"}, as_json},
      {"trim", {"chars"}, trimmed},
      {"unique", {"case_sensitive", "attribute"}, unique},
      {"upper", {}, in_case<Case::upper>},
  };
  const Builtin* filter = find_builtin(kFilters, name);
  if (filter == nullptr) fail_input("the filter '{}' is not supported", name);
  return *filter;
}

}  // namespace lathe::jinja
