#include <algorithm>

#include "core/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/builtins/strings.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace lathe::jinja {
namespace {

using Self = const Value&;
using Args = const Arguments&;

class BoundMethod : public Object {
 public:
  BoundMethod(const Builtin& method, Value self)
      : Object(self.depth()), method_(method), self_(std::move(self)) {}
  Value call(Arguments& arguments) override { return method_(self_, std::move(arguments)); }

 private:
  const Builtin& method_;
  Value self_;
};

template <Side side>
Value stripped(Self self, Args args) {
  return {std::string(strip(self.string(), args[0], side)), self.flavor()};
}

template <Side side>
Value parts(Self self, Args args) {
  return Value(split(self.string(), args[0], args[1], side));
}

template <Case wanted>
Value convert_case(Self self, Args) {
  return change_case(self.string(), wanted);
}

template <Side side>
bool has_at(const std::string& text, const Value& affix) {
  return side == Side::left ? text.starts_with(affix.string()) : text.ends_with(affix.string());
}

template <Side side>
Value has_affix(Self self, Args args) {
  if (!args[0].is_list()) return has_at<side>(self.string(), args[0]);
  const List& choices = args[0].list();
  return std::any_of(choices.begin(), choices.end(),
                     [&](Self affix) { return has_at<side>(self.string(), affix); });
}

template <Side side>
Value without_affix(Self self, Args args) {
  if (!has_at<side>(self.string(), args[0])) return self;
  const size_t size = args[0].string().size();
  return self.string().substr(side == Side::left ? size : 0, self.string().size() - size);
}

template <Side side>
Value position(Self self, Args args) {
  const Value part = slice(self, args[1], nullptr, nullptr);
  const std::string_view text = part.string();
  spend_on_search(text, args[0].string());
  const size_t at = side == Side::left ? text.find(args[0].string()) : text.rfind(args[0].string());
  return at == text.npos ? -1 : length(self) - count_characters(text.substr(at));
}

Value index_of(Self self, Args args) {
  const int64_t index =
      self.is_string() ? position<Side::left>(self, args).integer()
                       : std::find(self.list().begin(), self.list().end(), args[0]) - self.list().begin();
  if (index < 0 || (self.is_list() && index == length(self)))
    fail_input("{} was not found", to_repr(args[0]));
  return index;
}

Value is_digits(Self self, Args) {
  return self.is_true() && self.string().find_first_not_of("0123456789") == std::string::npos;
}

const std::vector<Builtin>& string_methods() {
  static const std::vector<Builtin> kMethods = {
      {"capitalize", {}, convert_case<Case::capitalized>},
      {"count",
       {"sub"},
       [](Self s, Args a) -> Value {
         return std::ssize(split(s.string(), a[0].string(), {}, Side::left)) - 1;
       }},
      {"endswith", {"suffix"}, has_affix<Side::right>},
      {"find", {"sub", "start"}, position<Side::left>},
      {"format", {"*"}, [](Self s, Args a) -> Value { return brace_format(s.string(), a); }},
      {"index", {"sub", "start"}, index_of},
      {"isdigit", {}, is_digits},
      {"isspace",
       {},
       [](Self s, Args) -> Value { return s.is_true() && strip(s.string(), {}, Side::left).empty(); }},
      {"join", {"iterable"}, [](Self s, Args a) -> Value { return join(iterated(a[0]).list(), s.string()); }},
      {"lower", {}, convert_case<Case::lower>},
      {"lstrip", {"chars"}, stripped<Side::left>},
      {"removeprefix", {"prefix"}, without_affix<Side::left>},
      {"removesuffix", {"suffix"}, without_affix<Side::right>},
      {"replace",
       {"old", "new", "count"},
       [](Self s, Args a) -> Value { return replace(s.string(), a[0].string(), a[1].string(), a[2]); }},
      {"rfind", {"sub", "start"}, position<Side::right>},
      {"rsplit", {"sep", "maxsplit"}, parts<Side::right>},
      {"rstrip", {"chars"}, stripped<Side::right>},
      {"split", {"sep", "maxsplit"}, parts<Side::left>},
      {"splitlines", {}, [](Self s, Args) { return Value(split_lines(s.string())); }},
      {"startswith", {"prefix"}, has_affix<Side::left>},
      {"strip", {"chars"}, stripped<Side::both>},
      {"title", {}, convert_case<Case::title>},
      {"upper", {}, convert_case<Case::upper>},
  };
  return kMethods;
}

Value entry_or_default(Self self, Args args) {
  Value found = self.get(args[0]);
  return found.is_defined() ? found : args.positional.size() > 1 ? args[1] : Value(nullptr);
}

// As in transformers' sandbox, no method changes a list or a dict.
const std::vector<Builtin>& dict_methods() {
  static const std::vector<Builtin> kMethods = {
      {"get", {"key", "default"}, entry_or_default},
      {"items", {}, [](Self s, Args) { return Value(entries(s)); }},
      {"keys", {}, [](Self s, Args) { return Value(s.keys()); }},
      {"values", {}, [](Self s, Args) { return Value(s.values()); }},
  };
  return kMethods;
}

const std::vector<Builtin>& list_methods() {
  static const std::vector<Builtin> kMethods = {
      {"count",
       {"value"},
       [](Self s, Args a) -> Value { return std::count(s.list().begin(), s.list().end(), a[0]); }},
      {"index", {"value"}, index_of},
  };
  return kMethods;
}

}  // namespace

const Builtin* find_builtin(const std::vector<Builtin>& table, std::string_view name) {
  const auto found =
      std::find_if(table.begin(), table.end(), [&](const Builtin& b) { return b.name == name; });
  return found == table.end() ? nullptr : &*found;
}

Value find_method(const Value& self, std::string_view name) {
  if (!self.is_string() && !self.is_dict() && !self.is_list()) return {};
  const Builtin* method = find_builtin(self.is_string() ? string_methods()
                                       : self.is_dict() ? dict_methods()
                                                        : list_methods(),
                                       name);
  return method != nullptr ? Value(std::make_shared<BoundMethod>(*method, self)) : Value();
}

List entries(const Value& dict) {
  List pairs;
  for (size_t i = 0; i < dict.keys().size(); ++i)
    pairs.emplace_back(List{dict.keys()[i], dict.values()[i]}, Value::Flavor::tuple);
  return pairs;
}

}  // namespace lathe::jinja
