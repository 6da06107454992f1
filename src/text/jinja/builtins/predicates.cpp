#include "core/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/operators.h"

// The tests that follow `is`.
namespace lathe::jinja {
namespace {

using Self = const Value&;
using Args = const Arguments&;
using Kind = Value::Kind;

// Jinja's undefined value acts as an empty sequence, and so passes for one.
template <Kind... kinds>
Value is_one_of(Self self, Args) {
  return ((self.kind() == kinds) || ...);
}

template <Operator op>
Value compares(Self self, Args args) {
  return apply(op, self, args[0]);
}

Value leaves(Self self, const Value& divisor, int64_t remainder) {
  return apply(Operator::modulo, self, divisor) == Value(remainder);
}

}  // namespace

const Builtin& test_named(std::string_view name) {
  constexpr auto kIsSequence = is_one_of<Kind::string, Kind::list, Kind::dict, Kind::undefined>;
  static const std::vector<Builtin> kTests = {
      {"defined", {}, [](Self s, Args) -> Value { return s.is_defined(); }},
      {"undefined", {}, is_one_of<Kind::undefined>},
      {"none", {}, is_one_of<Kind::none>},
      {"string", {}, is_one_of<Kind::string>},
      {"mapping", {}, is_one_of<Kind::dict>},
      {"iterable", {}, kIsSequence},
      {"sequence", {}, kIsSequence},
      {"boolean", {}, is_one_of<Kind::boolean>},
      {"integer", {}, is_one_of<Kind::integer>},
      {"float", {}, is_one_of<Kind::real>},
      {"number", {}, is_one_of<Kind::boolean, Kind::integer, Kind::real>},
      {"callable", {}, is_one_of<Kind::object, Kind::undefined>},
      {"true", {}, [](Self s, Args) -> Value { return s.kind() == Kind::boolean && s.is_true(); }},
      {"false", {}, [](Self s, Args) -> Value { return s.kind() == Kind::boolean && !s.is_true(); }},
      {"odd", {}, [](Self s, Args) { return leaves(s, int64_t{2}, 1); }},
      {"even", {}, [](Self s, Args) { return leaves(s, int64_t{2}, 0); }},
      {"divisibleby", {"num"}, [](Self s, Args a) { return leaves(s, a[0], 0); }},
      {"sameas", {"other"}, [](Self s, Args a) -> Value { return s.kind() == a[0].kind() && s == a[0]; }},
      {"in", {"seq"}, compares<Operator::in>},
      {"equalto", {"other"}, compares<Operator::equal>},
      {"eq", {"other"}, compares<Operator::equal>},
      {"==", {"other"}, compares<Operator::equal>},
      {"ne", {"other"}, compares<Operator::not_equal>},
      {"!=", {"other"}, compares<Operator::not_equal>},
      {"lessthan", {"other"}, compares<Operator::less>},
      {"lt", {"other"}, compares<Operator::less>},
      {"<", {"other"}, compares<Operator::less>},
      {"le", {"other"}, compares<Operator::less_equal>},
      {"<=", {"other"}, compares<Operator::less_equal>},
      {"greaterthan", {"other"}, compares<Operator::greater>},
      {"gt", {"other"}, compares<Operator::greater>},
      {">", {"other"}, compares<Operator::greater>},
      {"ge", {"other"}, compares<Operator::greater_equal>},
      {">=", {"other"}, compares<Operator::greater_equal>},
  };
  const Builtin* test = find_builtin(kTests, name);
  if (test == nullptr) fail_input("the test '{}' is not supported", name);
  return *test;
}

}  // namespace lathe::jinja
