#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "text/tokenizer/tokenizer.h"
#include "text/utf8.h"

namespace lathe {

// What a tokenizer.json searches for: a fixed string or a regular expression. Texts must be valid UTF-8.
class Pattern {
 public:
  static Pattern literal(std::string text);
  // In Oniguruma's dialect, which the tokenizers library uses. Throws InputError for what PCRE2 lacks.
  static Pattern regex(std::string_view expression);

  std::optional<TextSpan> find(std::string_view text, size_t from = 0) const;

  template <class Visit>
  void for_each_match(std::string_view text, const Visit& visit) const {
    size_t last_end = text.npos;
    for (size_t from = 0; const auto match = find(text, from);) {
      const bool empty = match->begin == match->end;
      if (!empty || match->end != last_end) visit(*match);
      from = last_end = match->end;
      if (from == text.size()) break;
      if (empty) from += character_at(text, from).size;
    }
  }

 private:
  struct Compiled;
  std::string text_;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace lathe
