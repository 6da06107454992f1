#include "generate/constraint/grammar/regex.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>

#include "core/ascii.h"
#include "core/error.h"
#include "text/utf8.h"

namespace lathe::grammar {
namespace {

constexpr size_t kLongestRegex = 20'000;
constexpr int kMaxGroupNesting = 50;

// What every dialect matches, and what any of them does.
struct CharacterClass {
  Characters surely, possibly;

  static CharacterClass exactly(const Characters& set) { return {set, set}; }
  CharacterClass operator~() const { return {~possibly, ~surely}; }
};

std::optional<CharacterClass> named_class(char letter) {
  const Characters digits('0', '9'), beyond_ascii(0x80, 0x10ffff), spaces = Characters::of(U" \t\n\v\f\r");
  const Characters word = digits | Characters('a', 'z') | Characters('A', 'Z') | Characters::of(U"_");
  const Characters other_spaces = Characters(0x1c, 0x1f) | Characters(0x2000, 0x200a) |
                                  Characters::of(U"\x85\xa0\x1680\x180e\x2028\x2029\x202f\x205f\x3000\xfeff");
  const int lower = std::tolower(static_cast<uint8_t>(letter));
  CharacterClass named{spaces, spaces | other_spaces};
  if (lower == 'd') named = {digits, digits | beyond_ascii};
  if (lower == 'w') named = {word, word | beyond_ascii};
  if (lower != 'd' && lower != 'w' && lower != 's') return std::nullopt;
  return lower == letter ? named : ~named;
}

class RegexReader {
 public:
  explicit RegexReader(std::string_view expression) : rest_(expression) {}

  Regex read(Anchoring anchoring) {
    const RegexItem any_text{~Characters(), {}, {}};
    Regex regex;
    do {
      has_start_ = has_end_ = false;
      RegexBranch branch = read_branch(true, 0);
      if (anchoring == Anchoring::search && has_start_ != has_end_)
        branch.insert(has_start_ ? branch.end() : branch.begin(), any_text);
      regex.push_back(std::move(branch));
    } while (skip("|"));
    if (!rest_.empty()) fail_input("a ) closes nothing");
    return regex;
  }

 private:
  bool skip(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t next_character() {
    if (rest_.empty()) fail_input("it ends too early");
    const Character next = character_at(rest_, 0);
    rest_.remove_prefix(next.size);
    return next.code;
  }

  // An anchor is dropped where nothing can come before it, or after it. Anywhere else it is refused.
  RegexBranch read_branch(bool at_start, int depth) {
    RegexBranch branch;
    const int ends_before = ends_;
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      if (skip("^")) {
        if (!at_start || !branch.empty()) fail_input("^ is supported only at the start");
        has_start_ = true;
        ++starts_;
      } else if (skip("$")) {
        has_end_ = true;
        ++ends_;
      } else if (ends_ > ends_before) {
        fail_input("$ is supported only at the end");
      } else {
        append_item(branch, at_start && branch.empty(), depth);
      }
    }
    return branch;
  }

  void append_item(RegexBranch& branch, bool at_start, int depth) {
    RegexItem item;
    const int anchors = starts_ + ends_;
    if (skip("(")) {
      item.group = read_group(at_start, depth + 1);
    } else {
      item.characters = read_atom();
      if (item.characters.empty()) fail_input("a class or an escape matches no character");
    }
    if (const auto counts = read_counts()) {
      item.counts = *counts;
      skip("?");  // a lazy repeat matches the same texts
      if (read_counts()) fail_input("possessive and doubled repeats are not supported");
      if (counts->most > 1 && starts_ + ends_ > anchors) fail_input("a repeated group holds ^ or $");
    }
    if (item.group.size() != 1 || item.counts.least != 1 || item.counts.most != 1)
      return branch.push_back(std::move(item));
    branch.insert(branch.end(), item.group[0].begin(), item.group[0].end());
  }

  Regex read_group(bool at_start, int depth) {
    if (depth > kMaxGroupNesting) fail_input("groups are nested more than {} deep", kMaxGroupNesting);
    if (skip("?=") || skip("?!") || skip("?<=") || skip("?<!"))
      fail_input("lookahead and lookbehind are not supported");
    if (skip("?P<") || skip("?<")) {
      while (next_character() != '>') {
      }
    } else if (!skip("?:") && skip("?")) {
      fail_input("flags such as (?i) are not supported");
    }
    Regex group;
    do {
      group.push_back(read_branch(at_start, depth));
    } while (skip("|"));
    if (!skip(")")) fail_input("a ( is not closed");
    return group;
  }

  // A brace that starts no count is an ordinary character.
  std::optional<Counts> read_counts() {
    if (skip("*")) return Counts{};
    if (skip("+")) return Counts{1};
    if (skip("?")) return Counts{0, 1};
    const size_t end = rest_.find_first_not_of("0123456789,", 1);
    if (!rest_.starts_with('{') || end == rest_.npos || end == 1 || rest_[end] != '}') return std::nullopt;
    const std::string_view text = rest_.substr(1, end - 1);
    const size_t comma = text.find(',');
    const auto least = parse_number<int64_t>(text.substr(0, comma));
    const auto most = comma + 1 == text.size() ? kUnbounded : parse_number<int64_t>(text.substr(comma + 1));
    if (!least || !most || *least > *most || *most > kUnbounded)
      fail_input("{{{}}} is no count. Write {{N}}, {{N,}} or {{N,M}}", text);
    rest_.remove_prefix(end + 1);
    return Counts{*least, *most};
  }

  Characters read_atom() {
    if (read_counts()) fail_input("a repeat follows nothing");
    if (skip(".")) return ~Characters::of(U"\n\r\x2028\x2029");
    if (!skip("[")) return read_member().surely;
    const bool is_negated = skip("^");
    if (rest_.starts_with(']')) fail_input("a class starts with ]. Write \\]");
    CharacterClass all;
    while (!skip("]")) {
      if (rest_.starts_with("[:")) fail_input("POSIX classes are not supported");
      CharacterClass member = read_member();
      if (member.possibly.size() == 1 && !rest_.starts_with("-]") && skip("-")) {
        const Characters last = read_member().possibly;
        const char32_t first = member.possibly.ranges()[0].first;
        if (last.size() != 1 || last.ranges()[0].first < first) fail_input("a class has a bad range");
        member = CharacterClass::exactly({first, last.ranges()[0].first});
      }
      all = {all.surely | member.surely, all.possibly | member.possibly};
    }
    return (is_negated ? ~all : all).surely;
  }

  CharacterClass read_member() {
    const bool is_escape = skip("\\");
    if (const auto named = is_escape && !rest_.empty() ? named_class(rest_[0]) : std::nullopt) {
      rest_.remove_prefix(1);
      return *named;
    }
    const char32_t code = is_escape ? read_escape() : next_character();
    return CharacterClass::exactly({code, code});
  }

  char32_t read_escape() {
    const char32_t letter = next_character();
    if (const size_t at = std::u32string_view(U"nrtfv").find(letter); at != std::u32string_view::npos)
      return U"\n\r\t\f\v"[at];
    if (letter == 'x' || letter == 'u') {
      const size_t size = letter == 'x' ? 2 : 4;
      uint32_t code = 0;
      if (rest_.size() < size ||
          std::from_chars(rest_.data(), rest_.data() + size, code, 16).ptr != rest_.data() + size)
        fail_input("\\{} needs {} hexadecimal digits", static_cast<char>(letter), size);
      rest_.remove_prefix(size);
      return code;
    }
    if (letter < 0x80 && std::isalnum(static_cast<int>(letter)))
      fail_input("\\{} is not supported", static_cast<char>(letter));
    return letter;
  }

  std::string_view rest_;
  bool has_start_ = false, has_end_ = false;  // in the outermost branch
  int starts_ = 0, ends_ = 0;                 // all so far
};

}  // namespace

Regex parse_regex(std::string_view expression, Anchoring anchoring) {
  if (expression.size() > kLongestRegex) fail_input("it is longer than {} bytes", kLongestRegex);
  if (find_invalid_utf8(expression)) fail_input("it is not valid UTF-8");
  return RegexReader(expression).read(anchoring);
}

}  // namespace lathe::grammar
