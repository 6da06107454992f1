#include "text/jinja/objects.h"

#include "core/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace lathe::jinja {
namespace {

// The limit of Jinja's sandbox.
constexpr size_t kMaxRange = 100'000;
constexpr size_t kMaxNamespaces = 1'000'000;

Value range(Arguments& arguments) {
  arguments.bind("range", {"start", "stop", "step"});
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = arguments[has_start ? 1 : 0].integer();
  const int64_t step = arguments.positional.size() > 2 ? arguments[2].integer() : 1;
  if (step == 0) fail_input("a range's step cannot be zero");
  List numbers;
  for (int64_t i = has_start ? arguments[0].integer() : 0; step > 0 ? i < stop : i > stop;) {
    if (numbers.size() == kMaxRange) fail_input("a range has more than {} items", kMaxRange);
    numbers.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value(std::move(numbers));
}

// dict()'s arguments: a dict or a list of pairs, then named values.
DictBuilder collect(const Arguments& arguments) {
  DictBuilder dict;
  for (const Value& source : arguments.positional) {
    spend(source.shallow_cost());
    for (const Value& pair : source.is_dict() ? entries(source) : source.list())
      dict.set(subscript(pair, int64_t{0}), subscript(pair, int64_t{1}));
  }
  for (const auto& [name, value] : arguments.named) dict.set(name, value);
  return dict;
}

std::string format_time(std::time_t time, const std::string& format) {
  std::tm local{};
  localtime_r(&time, &local);
  const size_t room = 256 + 32 * format.size();
  check_text_size(room);
  spend(std::ssize(format));
  std::string text(room, '\0');
  text.resize(std::strftime(text.data(), text.size(), format.c_str(), &local));
  return text;
}

}  // namespace

Value Namespace::attribute(const Value& name) {
  const Value* found = attributes.find(name);
  return found != nullptr ? *found : Value::undefined(name);
}

Loop::Loop(Value sequence, std::function<bool(const Value&)> admits)
    : Object(sequence.depth()), sequence_(std::move(sequence)), admits_(std::move(admits)) {}

bool Loop::has(int64_t index) {
  while (index >= std::ssize(admitted_) && tried_ < sequence_.list().size()) {
    const Value& item = sequence_.list()[tried_++];
    if (admits_(item)) admitted_.push_back(item);
  }
  return index >= 0 && index < std::ssize(admitted_);
}

int64_t Loop::length() {
  has(INT64_MAX);
  return std::ssize(admitted_);
}

std::optional<Value> Loop::advance() {
  return has(index_ + 1) ? std::optional(admitted_[++index_]) : std::nullopt;
}

Value Loop::attribute(const Value& name) {
  const std::string_view key = name.string();
  if (key == "first") return index_ == 0;
  if (key == "last") return !has(index_ + 1);
  if (key == "index0") return index_;
  if (key == "index") return index_ + 1;
  if (key == "length") return length();
  if (key == "revindex") return length() - index_;
  if (key == "revindex0") return length() - index_ - 1;
  if (key == "previtem" && has(index_ - 1)) return admitted_[index_ - 1];
  if (key == "nextitem" && has(index_ + 1)) return admitted_[index_ + 1];
  if (key == "depth" || key == "depth0") return int64_t{key == "depth"};
  if (key != "cycle") return Value::undefined(name);
  return Function::of([index = index_](Arguments& arguments) {
    if (arguments.positional.empty()) fail_input("loop.cycle needs values to cycle through");
    return arguments[index % std::ssize(arguments.positional)];
  });
}

// Emptying them all first breaks cycles, and keeps a long chain from being destroyed recursively.
Globals::~Globals() {
  for (const auto& space : namespaces_) space->attributes = {};
}

Value Globals::find(const Value& name) {
  const std::string_view key = name.string();
  if (key == "range") return Function::of(range);
  if (key == "dict") return Function::of([](Arguments& arguments) { return collect(arguments).build(); });
  if (key == "raise_exception")
    return Function::of([](Arguments& arguments) -> Value { throw InputError(to_text(arguments[0])); });
  if (key == "strftime_now")
    return Function::of(
        [this](Arguments& arguments) -> Value { return format_time(now_, arguments[0].string()); });
  if (key != "namespace") return Value::undefined(name);
  return Function::of([this](Arguments& arguments) {
    if (namespaces_.size() == kMaxNamespaces) fail_input("there are more than {} namespaces", kMaxNamespaces);
    const auto& space = namespaces_.emplace_back(std::make_shared<Namespace>());
    space->attributes = collect(arguments);
    return Value(space);
  });
}

}  // namespace lathe::jinja
