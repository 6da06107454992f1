#include "generate/constraint/grammar/texts.h"

#include <algorithm>
#include <utility>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "text/utf8.h"

namespace lathe::grammar {
namespace {

// From this many characters up, a large part of the vocabulary can pass a class, and each token must be
// tried.
constexpr int64_t kWideClass = 24;
constexpr double kWideClassCost = 200;

std::string json_escaped(std::string_view text) {
  const std::string quoted = to_line(text);
  return quoted.substr(1, quoted.size() - 2);
}

// The characters that cannot stand for themselves.
Characters reserved_in(const TextForm& form) {
  if (form.kind == TextForm::Kind::json) return Characters(0, 0x1f) | Characters::of(U"\"\\");
  if (trimmed(form.closing).empty()) return {};
  return Characters::of(
      std::u32string{character_at(form.closing, 0).code, character_at(trimmed(form.closing), 0).code});
}

// The rest of a JSON string, with its closing quote. A rule that ends in itself is XGrammar's fastest kind.
std::string rest_of_json_string(Ebnf& ebnf, const TextForm& form, bool may_be_empty) {
  const std::string hex = "[0-9a-fA-F]", plain = class_of(~reserved_in(form), true);
  const std::string escape =
      ebnf.rule(fmt::format(R"(["\\/bfnrt] | "u" [0-9a-ce-fA-CE-F] {0} {0} {0} | "u" [dD] [0-7] {0} {0} | )"
                            R"("u" [dD] [89abAB] {0} {0} "\\u" [dD] [c-fC-F] {0} {0})",
                            hex));
  const std::string first = fmt::format(R"({0} string_rest | "\\" {1} string_rest)", plain, escape);
  if (ebnf.is_new("string_rest")) ebnf.define("string_rest", R"("\"" | )" + first, R"([,:}\])])");
  return may_be_empty ? "string_rest" : ebnf.rule(first);
}

class RegexWriter {
 public:
  RegexWriter(Ebnf& ebnf, const TextForm& form) : ebnf_(ebnf), form_(form), reserved_(reserved_in(form)) {}

  // `copies` is how often XGrammar will write it out.
  std::string write(const Regex& regex, double copies, std::string_view opening, std::string_view closing) {
    std::vector<std::string> options;
    for (const RegexBranch& branch : regex) {
      std::string expression, text(opening);
      for (auto item = branch.begin(); item != branch.end(); ++item) {
        text += literal_of(*item);
        if (!literal_of(*item).empty()) continue;
        const std::string next = item + 1 == branch.end() ? std::string(closing) : literal_of(item[1]);
        expression =
            sequence({expression, ebnf_.literal(std::exchange(text, {})), write_item(*item, copies, next)});
      }
      options.push_back(sequence({expression, ebnf_.literal(text.append(closing))}));
    }
    return ebnf_.choice(options);
  }

 private:
  std::string spelling_of(char32_t code) const {
    std::string text;
    append_character(text, code);
    return form_.kind == TextForm::Kind::json ? json_escaped(text) : text;
  }

  // Empty unless the item is one fixed character.
  std::string literal_of(const RegexItem& item) const {
    const bool is_fixed = item.characters.size() == 1 && item.counts.least == 1 && item.counts.most == 1;
    return is_fixed ? spelling_of(item.characters.ranges()[0].first) : "";
  }

  // `next` is the literal that follows, if one does.
  std::string write_item(const RegexItem& item, double copies, std::string_view next) {
    const auto [least, most] = item.counts;
    const double written =
        copies * static_cast<double>(std::min<int64_t>(most == kUnbounded ? least + 1 : most, 256));
    if (!item.group.empty()) return ebnf_.repeat(write(item.group, written, "", ""), item.counts);

    // A wide class does without the reserved characters, which keeps its repeats fast.
    const Characters plain = item.characters - reserved_, special = item.characters - plain;
    if (!special.empty() && plain.size() < kWideClass)
      return ebnf_.repeat(spell_out(item.characters), item.counts);
    const double cost = plain.size() < kWideClass ? 2 : kWideClassCost;
    // XGrammar counts the repeats of a negated class in place of writing them out, if a literal ends them.
    const bool is_long = least > 1 || (most > 1 && most != kUnbounded);
    const char32_t follower = next.empty() ? 0x80 : static_cast<uint8_t>(next[0]);
    const bool is_counted = is_long && follower < 0x80 && !(Characters(follower, follower) - plain).empty();
    // Counted repeats of one class share their masks.
    const std::string one = class_of(plain, is_counted);
    if (!is_counted || ebnf_.is_new(one)) ebnf_.spend(cost * (is_counted ? 1 : written));
    if (is_long)
      return most == kUnbounded ? fmt::format("{}{{{},}}", one, least)
                                : fmt::format("{}{{{},{}}}", one, least, most);
    return most == kUnbounded ? sequence({least == 1 ? one : "", one + "*"}) : ebnf_.repeat(one, item.counts);
  }

  std::string spell_out(const Characters& set) {
    std::vector<std::string> options;
    for (const auto& [first, last] : set.ranges()) {
      for (char32_t code = first; code <= last; ++code) options.push_back(ebnf_.literal(spelling_of(code)));
    }
    return ebnf_.choice(options);
  }

  Ebnf& ebnf_;
  const TextForm& form_;
  Characters reserved_;
};

}  // namespace

std::string write_literal_text(Ebnf& ebnf, const TextForm& form, std::string_view text) {
  if (find_invalid_utf8(text)) fail_input("a text is not valid UTF-8.");
  const std::string inner = form.kind == TextForm::Kind::json ? json_escaped(text) : std::string(text);
  return ebnf.literal(form.opening + inner + form.closing);
}

std::string write_any_text(Ebnf& ebnf, const TextForm& form, Counts length) {
  using enum TextForm::Kind;
  if (form.kind == json && length.least <= 1 && length.most == kUnbounded)
    return sequence({ebnf.literal(form.opening), rest_of_json_string(ebnf, form, length.least == 0)});
  if (form.kind == delimited && length.least == 0 && length.most == kUnbounded) {
    return sequence(
        {ebnf.literal(form.opening), ebnf.text_without(trimmed(form.closing)), ebnf.literal(form.closing)});
  }
  if (form.kind != name) return write_regex(ebnf, form, {{RegexItem{~Characters(), {}, length}}});
  Regex identifier = parse_regex("\\w+", Anchoring::whole);
  identifier[0][0].counts = {std::max<int64_t>(length.least, 1), std::max<int64_t>(length.most, 1)};
  return write_regex(ebnf, form, identifier);
}

std::string write_regex(Ebnf& ebnf, const TextForm& form, const Regex& regex) {
  return RegexWriter(ebnf, form).write(regex, 1, form.opening, form.closing);
}

// Each admits the usual spellings, and nothing that a strict reader such as pydantic's would refuse.
std::optional<std::string> regex_of_format(std::string_view format) {
  const std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|)"
      R"(([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29))";
  const std::string clock = R"(([01]\d|2[0-3]):[0-5]\d)",
                    time = clock + R"(:[0-5]\d(\.\d{1,6})?(Z|[+-])" + clock + ")";
  const std::string hours = R"(T(\d{1,4}H(\d{1,4}M(\d{1,4}S)?)?|\d{1,4}M(\d{1,4}S)?|\d{1,6}S))";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))", hex = "[0-9a-fA-F]",
                    group = hex + "{1,4}";
  const std::string host = R"([a-z0-9][a-z0-9.-]*\.[a-z]{2,12})", path = "/[A-Za-z0-9._~/?&=+,;:@!$()*-]*";
  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return date + "T" + time;
  if (format == "duration") return fmt::format(R"(P(\d{{1,3}}[WMY]|\d{{1,4}}D({0})?|{0}))", hours);
  if (format == "ipv4") return fmt::format(R"({0}\.{0}\.{0}\.{0})", octet);
  if (format == "ipv6") return fmt::format("({0}:){{7}}{0}|({0}(:{0}){{0,3}})?::({0}(:{0}){{0,2}})?", group);
  if (format == "hostname") return host;
  if (format == "email") return R"([A-Za-z0-9][A-Za-z0-9._+-]*@)" + host;
  if (format == "uri") return fmt::format("https?://{0}|https?://{0}{1}", host, path);
  if (!is_one_of(format, {"uuid", "uuid1", "uuid3", "uuid4", "uuid5"})) return std::nullopt;
  const bool has_version = format != "uuid";
  return fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", hex,
                     has_version ? std::string(format.substr(4)) : hex, has_version ? "[89abAB]" : hex);
}

}  // namespace lathe::grammar
