#include "support/files.h"
#include "text/jinja/template.h"

namespace lathe::jinja {
namespace {

// A search pays for its worst case, so this one uses up all but a million steps in no time.
constexpr const char* kSpendMost = "{% if 'a' * 315000 in 'a' * 630000 %}{% endif %}";

std::string render(const std::string& source) { return Template(source, "chat.jinja").render({}, 0); }

TEST(JinjaLimits, WorkInsideOneFilterOrFunctionCountsAsSteps) {
  EXPECT_EQ(render(kSpendMost + std::string("{{ range(99999) | sum }}")), "4999850001");
  for (const char* expression : {
           "([[1]] * 9000) | sum(start=[])",
           "(['a'] * 9000) | map('replace', 'a', 'b' * 9000)",
           "range(9000) | select('in', range(9000))",
           "(['a' * 9000] * 9000) | map('length')",
           "([range(900)] * 9000) | unique",
           "('a' * 9000).strip('b' * 9000 + 'a')",
           "('a' * 200000).find('a' * 99999 + 'b')",
           "('a' * 200000).split('a' * 99999 + 'b')",
       }) {
    EXPECT_THAT([&] { render(fmt::format("{}{{% set x = {} %}}", kSpendMost, expression)); },
                refuses_with("chat.jinja:1: ", "steps"))
        << expression;
  }
}

TEST(JinjaLimits, LookingUpAKeyTakesFewStepsInADictOfAnySize) {
  DictBuilder dict, variables;
  for (int64_t i = 0; i < 20'000; ++i) dict.set(std::to_string(i), i);
  dict.set(int64_t{1}, "one");
  dict.set(0.0, "zero");
  dict.set(Value(List{"a"}, Value::Flavor::tuple), "tuple");
  dict.set("0", "first");
  const Value built = dict.build();
  variables.set("d", built);
  const Template source(kSpendMost + std::string("{% for k in d %}{{ '' if k in d else k }}{% endfor %}"
                                                 "{{ d['19999'] }} {{ d[1.0] }} {{ d[true] }} {{ d[-0.0] }} "
                                                 "{{ d[('a',)] }} {{ d[d | first] }} {{ 'x' in d }}"),
                        "chat.jinja");
  EXPECT_EQ(source.render(variables, 0), "19999 one one zero tuple first False");
  const Value without = built.with("5", Value());
  EXPECT_FALSE(without.get("5").is_defined());
  EXPECT_EQ(without.get("6").integer(), 6);
}

TEST(JinjaLimits, TheSourceAndATimeFormatAreBounded) {
  EXPECT_EQ(render(std::string(1 << 20, 'a')).size(), 1 << 20);
  EXPECT_THAT([] { render(std::string((1 << 20) + 1, 'a')); }, refuses_with("chat.jinja", "1 MiB"));
  EXPECT_THAT([] { render("{{ strftime_now('aaaa' * 999999) }}"); }, refuses_with("64 MiB"));
}

}  // namespace
}  // namespace lathe::jinja
