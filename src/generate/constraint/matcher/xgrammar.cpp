#include <xgrammar/xgrammar.h>

#include <stdexcept>

#include "core/error.h"
#include "generate/constraint/matcher/matcher.h"

// The library has these in a header that it does not install.
namespace xgrammar {
// NOLINTBEGIN(readability-identifier-naming)
std::string GenerateRangeRegex(std::optional<int64_t> start, std::optional<int64_t> end);
std::string GenerateFloatRangeRegex(std::optional<double> start, std::optional<double> end,
                                    bool exclusive_start, bool exclusive_end);
// NOLINTEND(readability-identifier-naming)
}  // namespace xgrammar

namespace lathe::grammar {
namespace {

class LibraryMatcher final : public Matcher {
 public:
  explicit LibraryMatcher(xgrammar::GrammarMatcher matcher) : matcher_(std::move(matcher)) {}

  std::unique_ptr<Matcher> fork() const override { return std::make_unique<LibraryMatcher>(matcher_.Fork()); }
  bool accept_token(TokenId token) override { return matcher_.AcceptToken(token); }
  bool accept_text(const std::string& text) override { return matcher_.AcceptString(text); }
  void rollback(int steps) override { matcher_.Rollback(steps); }
  bool is_complete() const override { return matcher_.IsCompleted(); }

  void fill(std::span<uint32_t> mask) override {
    int64_t words = std::ssize(mask);
    DLTensor tensor{.data = mask.data(),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &words};
    matcher_.FillNextTokenBitmask(&tensor);
  }

 private:
  xgrammar::GrammarMatcher matcher_;
};

class LibraryCompiler final : public Compiler {
 public:
  // The cache lets grammars share the masks of the rules that they have in common, such as that of a string.
  static constexpr int64_t kCacheBytes = 96 << 20;

  // It is told of no stop tokens, because each request has its own.
  explicit LibraryCompiler(const std::vector<std::string>& tokens)
      : compiler_(
            xgrammar::TokenizerInfo(tokens, xgrammar::VocabType::RAW, std::nullopt, std::vector<int32_t>()),
            /*max_threads=*/1, /*cache_enabled=*/true, kCacheBytes) {}

  std::unique_ptr<Matcher> compile(const std::string& ebnf) override {
    try {
      return std::make_unique<LibraryMatcher>(xgrammar::GrammarMatcher(compiler_.CompileGrammar(ebnf)));
    } catch (const std::runtime_error& error) {
      fail_input("XGrammar cannot compile this constraint. Simplify it. {}", error.what());
    }
  }

 private:
  xgrammar::GrammarCompiler compiler_;
};

}  // namespace

std::unique_ptr<Compiler> make_compiler(const std::vector<std::string>& tokens) {
  return std::make_unique<LibraryCompiler>(tokens);
}

std::string integer_regex(std::optional<int64_t> least, std::optional<int64_t> most) {
  return xgrammar::GenerateRangeRegex(least, most);
}

std::string decimal_regex(std::optional<double> low, std::optional<double> high, bool excludes_low,
                          bool excludes_high) {
  return xgrammar::GenerateFloatRangeRegex(low, high, excludes_low, excludes_high);
}

}  // namespace lathe::grammar
