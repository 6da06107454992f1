#include "text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cctype>

#include "core/error.h"

namespace lathe {
namespace {

// PCRE2's own \s takes in U+180E, and its \w leaves out marks.
constexpr std::string_view kSpaces = R"(\t-\r\x{85}\p{Z})";
constexpr std::string_view kWordCharacters =
    R"(\p{L}\p{Nl}\p{M}\p{Nd}\p{Pc}\x{200c}\x{200d}\x{24b6}-\x{24e9})";

// Backtracking over one run costs a step for each character, and a run may be a whole document.
uint32_t match_limit(size_t bytes) { return std::min<size_t>(1'000'000 + 1000 * bytes, 2'000'000'000); }
constexpr uint32_t kHeapLimitKiB = 1 << 20;

std::string translate_escape(char letter, bool in_class) {
  const int lower = std::tolower(static_cast<unsigned char>(letter));
  const bool negated = lower != letter;
  if ((lower != 's' && lower != 'w') || (in_class && negated)) return {'\\', letter};
  const std::string_view members = lower == 's' ? kSpaces : kWordCharacters;
  return in_class ? std::string(members) : fmt::format("[{}{}]", negated ? "^" : "", members);
}

std::string to_pcre2(std::string_view expression) {
  std::string result;
  bool in_class = false;
  for (size_t i = 0; i < expression.size(); ++i) {
    const std::string_view rest = expression.substr(i);
    if (rest[0] == '\\' && rest.size() > 1) {
      result += translate_escape(expression[++i], in_class);
      continue;
    }
    // PCRE2 would accept these and read them differently.
    if (in_class && (rest[0] == '[' || rest.starts_with("&&")))
      fail_input("the regular expression {} nests character classes, which is not supported", expression);
    if (rest[0] == '[' || rest[0] == ']') in_class = rest[0] == '[';
    result += rest[0];
  }
  return result;
}

std::string describe(int error) {
  PCRE2_UCHAR message[200];
  pcre2_get_error_message(error, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

template <auto Free>
struct Deleter {
  void operator()(auto* object) const { Free(object); }
};

// What one thread needs to search.
struct Matcher {
  Matcher() { pcre2_set_heap_limit(context.get(), kHeapLimitKiB); }

  std::unique_ptr<pcre2_match_data, Deleter<pcre2_match_data_free>> match{
      pcre2_match_data_create(1, nullptr)};
  std::unique_ptr<pcre2_match_context, Deleter<pcre2_match_context_free>> context{
      pcre2_match_context_create(nullptr)};
};

}  // namespace

struct Pattern::Compiled {
  std::unique_ptr<pcre2_code, Deleter<pcre2_code_free>> code;
  bool has_jit = false;
};

Pattern Pattern::literal(std::string text) {
  if (text.empty()) return regex("");
  Pattern pattern;
  pattern.text_ = std::move(text);
  return pattern;
}

Pattern Pattern::regex(std::string_view expression) {
  const std::string source = to_pcre2(expression);
  auto compiled = std::make_shared<Compiled>();
  int error = 0;
  size_t error_offset = 0;
  compiled->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                     PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                                     &error, &error_offset, nullptr));
  if (!compiled->code) fail_input("cannot use the regular expression {}: {}", expression, describe(error));
  compiled->has_jit = pcre2_jit_compile(compiled->code.get(), PCRE2_JIT_COMPLETE) == 0;
  Pattern pattern;
  pattern.text_ = expression;
  pattern.compiled_ = std::move(compiled);
  return pattern;
}

std::optional<TextSpan> Pattern::find(std::string_view text, size_t from) const {
  if (!compiled_) {
    const size_t begin = text.find(text_, from);
    return begin == text.npos ? std::nullopt : std::optional(TextSpan{begin, begin + text_.size()});
  }
  thread_local const Matcher matcher;
  pcre2_set_match_limit(matcher.context.get(), match_limit(text.size() - from));
  const auto search = [&](auto engine, uint32_t options) {
    return engine(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                  options, matcher.match.get(), matcher.context.get());
  };
  int status = compiled_->has_jit ? search(pcre2_jit_match, 0) : PCRE2_ERROR_JIT_STACKLIMIT;
  // The interpreter is slower, but backtracks on the heap.
  if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = search(pcre2_match, PCRE2_NO_JIT | PCRE2_NO_UTF_CHECK);
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0)
    fail_input("the tokenizer's rule {} gave up: {}. Use shorter texts.", text_, describe(status));
  const size_t* bounds = pcre2_get_ovector_pointer(matcher.match.get());
  return TextSpan{bounds[0], bounds[1]};
}

}  // namespace lathe
