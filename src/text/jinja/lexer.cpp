#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "text/jinja/builtins/strings.h"
#include "text/utf8.h"

namespace lathe::jinja {
namespace {

using TokenKind = Token::Kind;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_part(char c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

class Lexer {
 public:
  Lexer(std::string_view source, const std::string& file)
      : source_(replace_all(replace_all(source, "\r\n", "\n"), "\r", "\n")), file_(file) {
    if (source_.ends_with('\n')) source_.pop_back();
  }

  std::vector<Token> run() {
    while (at_ < source_.size()) {
      size_t tag = source_.find('{', at_);
      while (tag != source_.npos && std::string_view("{%#").find(source_[tag + 1]) == source_.npos)
        tag = source_.find('{', tag + 1);
      read_text(std::min(tag, source_.size()));
      if (at_ < source_.size()) read_tag();
    }
    add(TokenKind::end, "");
    return std::move(tokens_);
  }

 private:
  std::string_view rest() const { return std::string_view(source_).substr(at_); }
  char peek(size_t ahead = 0) const { return at_ + ahead < source_.size() ? source_[at_ + ahead] : '\0'; }
  void add(TokenKind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }
  [[noreturn]] void fail_here(std::string_view cause) const { fail_input("{}:{}: {}", file_, line_, cause); }

  std::string_view take(size_t count) {
    const std::string_view taken = rest().substr(0, count);
    line_ += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    at_ += taken.size();
    return taken;
  }

  void skip_spaces() { take(rest().size() - trim_start(rest(), is_python_space).size()); }

  // The text up to the tag at `end`, less the white space that the tag swallows.
  void read_text(size_t end) {
    const bool starts_line = at_ == 0 || source_[at_ - 1] == '\n';
    std::string_view text = take(end - at_);
    if (peek(2) == '-') {
      text = trim_end(text, is_python_space);
    } else if (peek(2) != '+' && (peek(1) == '%' || peek(1) == '#')) {
      const std::string_view kept =
          trim_end(text, [](char32_t code) { return code != '\n' && is_python_space(code); });
      if (kept.empty() ? starts_line : kept.ends_with('\n')) text = kept;
    }
    if (!text.empty()) add(TokenKind::text, text);
  }

  void take_opening() { take(peek(2) == '-' || peek(2) == '+' ? 3 : 2); }

  // Takes `closing`, with its sign, and the white space that it swallows.
  bool take_closing(std::string_view closing, bool trims_newline) {
    const char sign = peek() == '-' || peek() == '+' ? peek() : '\0';
    if (!rest().substr(sign != '\0').starts_with(closing)) return false;
    take(closing.size() + (sign != '\0'));
    if (sign == '-') skip_spaces();
    if (sign == '\0' && trims_newline && peek() == '\n') take(1);
    return true;
  }

  // Whether the tag at `tag` holds nothing but `word`.
  bool is_bare_block(size_t tag, std::string_view word) const {
    std::string_view text = std::string_view(source_).substr(tag);
    const auto padding = [](char32_t code) { return code == '-' || code == '+' || is_python_space(code); };
    if (!text.starts_with("{%")) return false;
    text = trim_start(text.substr(2), padding);
    return text.starts_with(word) && trim_start(text.substr(word.size()), padding).starts_with("%}");
  }

  void skip_tag(std::string_view closing, bool trims_newline) {
    take_opening();
    if (rest().find(closing) == source_.npos)
      fail_here(fmt::format("the tag is never closed with {}", closing));
    while (!take_closing(closing, trims_newline)) take(1);
  }

  void read_raw() {
    skip_tag("%}", false);
    size_t end = source_.find("{%", at_);
    while (end != source_.npos && !is_bare_block(end, "endraw")) end = source_.find("{%", end + 1);
    if (end == source_.npos) fail_here("'raw' is never closed with 'endraw'");
    read_text(end);
    skip_tag("%}", true);
  }

  void read_tag() {
    if (peek(1) == '#') return skip_tag("#}", true);
    if (is_bare_block(at_, "raw")) return read_raw();
    const bool block = peek(1) == '%';
    const std::string_view closing = block ? "%}" : "}}";
    const int first_line = line_;
    add(block ? TokenKind::block_begin : TokenKind::print_begin, rest().substr(0, 2));
    take_opening();
    open_braces_ = 0;
    for (skip_spaces(); open_braces_ > 0 || !take_closing(closing, block); skip_spaces()) {
      if (rest().empty()) fail_input("{}:{}: the tag is never closed with {}", file_, first_line, closing);
      read_token();
    }
    tokens_.push_back({TokenKind::tag_end, std::string(closing), tokens_.back().line});
  }

  void read_token() {
    const char c = peek();
    if (c == '\'' || c == '"') return read_string();
    if (is_digit(c)) return read_number();
    size_t size = 0;
    while (is_name_part(peek(size))) ++size;
    if (size > 0) return add(TokenKind::name, take(size));
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest().starts_with(pair)) return add(TokenKind::symbol, take(2));
    }
    open_braces_ += (c == '{') - (c == '}');
    add(TokenKind::symbol, take(character_at(source_, at_).size));
  }

  void read_number() {
    size_t size = 0;
    const auto skip_digits = [&] {
      while (is_digit(peek(size)) || (peek(size) == '_' && is_digit(peek(size + 1)))) ++size;
    };
    skip_digits();
    const size_t whole = size;
    if (source_[at_ - 1] != '.') {  // in `rows.0.1` both numbers are indices
      if (peek(size) == '.' && is_digit(peek(size + 1))) ++size;
      skip_digits();
      const size_t exponent = size + 1 + (peek(size + 1) == '-' || peek(size + 1) == '+');
      if ((peek(size) == 'e' || peek(size) == 'E') && is_digit(peek(exponent))) size = exponent;
      skip_digits();
    }
    add(size == whole ? TokenKind::integer : TokenKind::real, replace_all(take(size), "_", ""));
  }

  void read_string() {
    const int first_line = line_;
    const char quote = take(1)[0];
    std::string text;
    while (peek() != quote) {
      if (rest().empty()) fail_input("{}:{}: the string is never closed", file_, first_line);
      const char c = take(1)[0];
      if (c == '\\') {
        read_escape(text);
      } else {
        text += c;
      }
    }
    take(1);
    tokens_.push_back({TokenKind::string, std::move(text), first_line});
  }

  void read_escape(std::string& text) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char c = peek();
    const size_t hex_digits = c == 'x' ? 2 : c == 'u' ? 4 : c == 'U' ? 8 : 0;
    if (const size_t index = kLetters.find(c); index != kLetters.npos || c == '\n') {
      if (c != '\n') text += kMeanings[index];
      take(1);
    } else if (hex_digits > 0 || (c >= '0' && c <= '7')) {
      take(hex_digits > 0);
      const std::string_view digits = rest().substr(0, hex_digits > 0 ? hex_digits : 3);
      uint32_t code = 0;
      const size_t used =
          std::from_chars(digits.data(), digits.data() + digits.size(), code, hex_digits > 0 ? 16 : 8).ptr -
          digits.data();
      if (used < hex_digits || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
        fail_here(fmt::format("\\{}{} is not a character", c, digits));
      take(used);
      append_character(text, code);
    } else {
      text += '\\';
    }
  }

  std::string source_;
  const std::string& file_;
  size_t at_ = 0;
  int line_ = 1;
  int open_braces_ = 0;  // inside a dict, }} does not end the tag
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, const std::string& file) {
  return Lexer(source, file).run();
}

}  // namespace lathe::jinja
