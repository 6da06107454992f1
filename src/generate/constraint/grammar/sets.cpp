#include "generate/constraint/grammar/sets.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/json.h"

namespace lathe::grammar {
namespace {

// Any order takes a rule for each subset.
constexpr size_t kMaxUnorderedValues = 8;

struct SetWriter {
  // What may follow `written` items, of which the rest may be any of `left`. Nothing if those are too few.
  std::optional<std::string> write(const std::vector<std::string>& left, int64_t written) {
    if (written + std::ssize(left) < counts.least) return std::nullopt;
    if (left.empty() || written == counts.most) return "";
    // Without a maximum, the count matters only until the minimum is reached.
    if (counts.most == kUnbounded) written = std::min(written, std::max<int64_t>(counts.least, 1));
    if (const auto found = rules.find({left, written}); found != rules.end()) return found->second;
    ebnf.spend(static_cast<double>(left.size()));
    std::vector<std::string> options;
    for (auto next = left.begin(); next != left.end(); ++next) {
      std::vector<std::string> others(is_ordered ? next : left.begin(), next);
      others.insert(others.end(), next + 1, left.end());
      if (const auto rest = write(others, written + 1)) options.push_back(sequence({*next, *rest}));
    }
    std::string rule = sequence({written > 0 ? comma : "", ebnf.choice(options)});
    if (written >= counts.least) rule = alternatives({"", rule});
    return rules[{left, written}] = ebnf.rule(rule);
  }

  Ebnf& ebnf;
  std::string comma;
  Counts counts;
  bool is_ordered;
  std::map<std::pair<std::vector<std::string>, int64_t>, std::string> rules;
};

}  // namespace

std::optional<std::string> write_set(Ebnf& ebnf, const Notations& notations, const Notation& notation,
                                     std::span<const Json* const> values, Counts counts) {
  std::vector<std::string> items;
  for (auto value = values.begin(); value != values.end(); ++value) {
    if (std::none_of(values.begin(), value, [&](const Json* earlier) { return *earlier == **value; }))
      items.push_back(ebnf.rule(notations.write_constant(ebnf, **value, notation)));
  }
  if (counts.most >= std::ssize(items)) counts.most = kUnbounded;
  const auto inner =
      SetWriter{ebnf, notation.comma, counts, items.size() > kMaxUnorderedValues}.write(items, 0);
  return inner ? std::optional(sequence({"\"[\"", *inner, "\"]\""})) : std::nullopt;
}

}  // namespace lathe::grammar
