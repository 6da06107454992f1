#include "core/error.h"
#include "generate/constraint/matcher/matcher.h"

namespace lathe::grammar {
namespace {

[[noreturn]] void refuse_without_xgrammar() {
  fail_input(
      "this build has no XGrammar, which JSON schemas, regular expressions, choices and enforced tool calls "
      "need. "
      "Build Lathe again while pip is online, with CMAKE_FLAGS=-DLATHE_XGRAMMAR=ON.");
}

}  // namespace

std::unique_ptr<Compiler> make_compiler(const std::vector<std::string>&) { refuse_without_xgrammar(); }

std::string integer_regex(std::optional<int64_t>, std::optional<int64_t>) { refuse_without_xgrammar(); }

std::string decimal_regex(std::optional<double>, std::optional<double>, bool, bool) {
  refuse_without_xgrammar();
}

}  // namespace lathe::grammar
