#include "generate/constraint/grammar/ebnf.h"

#include <algorithm>

#include "core/error.h"

namespace lathe::grammar {
namespace {

constexpr double kMaxPositions = 60'000;
// XGrammar writes a repeat out up to about this many times, and counts beyond that.
constexpr int64_t kUnrolledRepeats = 256;

std::string or_empty_literal(const std::string& expression) {
  return expression.empty() ? "\"\"" : expression;
}

}  // namespace

std::string Ebnf::rule(const std::string& body, std::string_view lookahead) {
  const auto [entry, is_new] = names_.try_emplace(body + std::string(lookahead));
  if (is_new) define(entry->second = new_name(), body, lookahead);
  return entry->second;
}

std::string Ebnf::new_name() {
  spend(2);
  return fmt::format("r{}", count_++);
}

void Ebnf::define(const std::string& name, const std::string& body, std::string_view lookahead) {
  text_ += fmt::format("{} ::= {}", name, or_empty_literal(body));
  text_ += lookahead.empty() ? "\n" : fmt::format(" (={})\n", lookahead);
}

std::string Ebnf::choice(const std::vector<std::string>& options) {
  return options.size() == 1 ? options[0] : rule(alternatives(options));
}

std::string Ebnf::repeat(const std::string& expression, Counts counts) {
  if (counts.most == 0 || expression.empty()) return "";
  if (counts.most == 1) return counts.least == 1 ? expression : choice({"", expression});
  spend(static_cast<double>(
      std::min(counts.most == kUnbounded ? counts.least : counts.most, kUnrolledRepeats)));
  const std::string name = rule(expression);
  if (counts.most != kUnbounded) return fmt::format("{}{{{},{}}}", name, counts.least, counts.most);
  return counts.least == 0 ? name + "*" : fmt::format("{}{{{},}}", name, counts.least);
}

std::string Ebnf::literal(std::string_view text) {
  if (text.empty()) return "";
  spend(static_cast<double>(text.size()) / 4);
  std::string quoted = "\"";
  for (const char c : text) {
    const auto byte = static_cast<uint8_t>(c);
    quoted += byte < 0x20 || c == '"' || c == '\\' ? fmt::format("\\u{:04x}", byte) : std::string(1, c);
  }
  return quoted + '"';
}

std::string Ebnf::text_without(std::string_view marker) {
  return rule(fmt::format("TagDispatch(excludes=({},))", literal(marker)));
}

void Ebnf::spend(double positions) {
  if ((spent_ += positions) > kMaxPositions)
    fail_input(
        "the schema, expression or list is too large: its grammar would take too long to compile. Use fewer "
        "or shorter names, values or patterns.");
}

std::string Ebnf::text(const std::string& root) const {
  return fmt::format("root ::= {}\n{}", or_empty_literal(root), text_);
}

std::string class_of(const Characters& set, bool as_negation) {
  const Characters listed = as_negation ? ~set : set;
  std::string text = as_negation ? R"([^\ud800-\udfff)" : "[";
  for (const auto& [first, last] : listed.ranges())
    text += fmt::format("\\U{:08x}-\\U{:08x}", static_cast<uint32_t>(first), static_cast<uint32_t>(last));
  return text + ']';
}

std::string alternatives(const std::vector<std::string>& options) {
  std::string body;
  for (const std::string& option : options) body += (body.empty() ? "" : " | ") + or_empty_literal(option);
  return body;
}

std::string sequence(std::initializer_list<std::string_view> parts) {
  std::string joined;
  for (const std::string_view part : parts) {
    if (!joined.empty() && !part.empty()) joined += ' ';
    joined += part;
  }
  return joined;
}

}  // namespace lathe::grammar
