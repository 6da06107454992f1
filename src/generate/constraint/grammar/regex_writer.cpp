#include <algorithm>
#include <utility>

#include "core/error.h"
#include "generate/constraint/grammar/texts.h"
#include "text/utf8.h"

namespace lathe::grammar {
namespace {

// From this many characters up, a large part of the vocabulary can pass a class, and each token must be
// tried.
constexpr int64_t kWideClass = 24;
constexpr double kWideClassCost = 200;

double times_written(Counts counts) {
  return static_cast<double>(
      std::min<int64_t>(counts.most == kUnbounded ? counts.least + 1 : counts.most, 256));
}

// As rules, (\w+ ?)* keeps a parse for each way to split the text, and tries most tokens anew at each step.
bool needs_automaton(const Regex& regex, bool in_group) {
  return std::any_of(regex.begin(), regex.end(), [&](const RegexBranch& branch) {
    return std::any_of(branch.begin(), branch.end(), [&](const RegexItem& item) {
      if (item.group.empty())
        return in_group && item.counts.most == kUnbounded && item.characters.size() >= kWideClass;
      return item.counts.most > 8 || needs_automaton(item.group, true);
    });
  });
}

// The text in the dialect of XGrammar's Regex(), whatever its characters.
std::string escaped_for_automaton(std::string_view text) {
  std::string escaped;
  for (size_t at = 0; at < text.size(); at += character_at(text, at).size)
    escaped += fmt::format("\\u{{{:x}}}", static_cast<uint32_t>(character_at(text, at).code));
  return escaped;
}

class RegexWriter {
 public:
  RegexWriter(Ebnf& ebnf, const TextForm& form) : ebnf_(ebnf), form_(form), reserved_(form.reserved()) {}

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

  // For XGrammar's Regex(), which makes one automaton of it.
  std::string write_for_automaton(const Regex& regex, double copies) {
    std::string text;
    for (const RegexBranch& branch : regex) {
      text += text.empty() ? "(" : "|";
      for (const RegexItem& item : branch) {
        const auto [least, most] = item.counts;
        const double written = copies * times_written(item.counts);
        const std::string one = item.group.empty() ? class_for_automaton(item.characters, written)
                                                   : write_for_automaton(item.group, written);
        // Its {n,} is wrong for a group with several branches: (aa+|b){1,} matches bba.
        const int64_t counted = most == kUnbounded ? least : most;
        if (counted > 0)
          text += least == 1 && counted == 1 ? one : fmt::format("{}{{{},{}}}", one, least, counted);
        if (most == kUnbounded) text += one + "*";
      }
    }
    return text + ")";
  }

 private:
  std::string class_for_automaton(const Characters& set, double copies) {
    const Characters plain = set - reserved_;
    const bool is_wide = plain.size() >= kWideClass;
    ebnf_.spend(copies * (is_wide ? kWideClassCost : 2));
    std::string text;
    // A class there must keep to one length in UTF-8, or it admits overlong encodings.
    for (const Characters& alike : {Characters(0, 0x7f), Characters(0x80, 0x7ff), Characters(0x800, 0xffff),
                                    Characters(0x10000, 0x10ffff)}) {
      const Characters part = plain - ~alike;
      if (part.empty()) continue;
      text += text.empty() ? "[" : "|[";
      for (const auto& [first, last] : part.ranges())
        text +=
            fmt::format("\\u{{{:x}}}-\\u{{{:x}}}", static_cast<uint32_t>(first), static_cast<uint32_t>(last));
      text += ']';
    }
    for (const std::string& spelling : spellings_of(is_wide ? Characters() : set - plain))
      text += (text.empty() ? "" : "|") + escaped_for_automaton(spelling);
    return "(" + text + ")";
  }

  std::vector<std::string> spellings_of(const Characters& set) const {
    std::vector<std::string> spellings;
    for (const auto& [first, last] : set.ranges()) {
      for (char32_t code = first; code <= last; ++code) spellings.push_back(spelling_of(code));
    }
    return spellings;
  }

  std::string spelling_of(char32_t code) const {
    std::string text;
    append_character(text, code);
    return form_.spelling_of(text);
  }

  // Empty unless the item is one fixed character.
  std::string literal_of(const RegexItem& item) const {
    const bool is_fixed = item.characters.size() == 1 && item.counts.least == 1 && item.counts.most == 1;
    return is_fixed ? spelling_of(item.characters.ranges()[0].first) : "";
  }

  // `next` is the literal that follows, if one does.
  std::string write_item(const RegexItem& item, double copies, std::string_view next) {
    const auto [least, most] = item.counts;
    const double written = copies * times_written(item.counts);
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
    std::vector<std::string> options = spellings_of(set);
    for (std::string& option : options) option = ebnf_.literal(option);
    return ebnf_.choice(options);
  }

  Ebnf& ebnf_;
  const TextForm& form_;
  Characters reserved_;
};

}  // namespace

std::string write_regex(Ebnf& ebnf, const TextForm& form, const Regex& regex) {
  RegexWriter writer(ebnf, form);
  if (!needs_automaton(regex, false)) return writer.write(regex, 1, form.opening, form.closing);
  const std::string text = escaped_for_automaton(form.opening) + writer.write_for_automaton(regex, 1) +
                           escaped_for_automaton(form.closing);
  return ebnf.rule(fmt::format("Regex(\"{}\")", replace_all(text, "\\", "\\\\")));
}

}  // namespace lathe::grammar
