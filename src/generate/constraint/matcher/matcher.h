#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/token_id.h"

// What Lathe uses of XGrammar. In a build without it, the three functions throw InputError.
namespace lathe::grammar {

// A position in a compiled grammar.
class Matcher {
 public:
  virtual ~Matcher() = default;

  virtual std::unique_ptr<Matcher> fork() const = 0;
  // Each is one step, or is false and changes nothing. A token must have bytes.
  virtual bool accept_token(TokenId token) = 0;
  virtual bool accept_text(const std::string& text) = 0;
  virtual void rollback(int steps) = 0;
  // Whether the text may end here.
  virtual bool is_complete() const = 0;
  // Sets a bit for each token that may come next. `mask` has exactly the words that the vocabulary needs.
  virtual void fill(std::span<uint32_t> mask) = 0;
};

// Threads may share one.
class Compiler {
 public:
  virtual ~Compiler() = default;

  // The start of a grammar in XGrammar's EBNF.
  virtual std::unique_ptr<Matcher> compile(const std::string& ebnf) = 0;
};

// `tokens` holds the bytes of each id.
std::unique_ptr<Compiler> make_compiler(const std::vector<std::string>& tokens);

// Regular expressions for the numbers in a range. One for an empty range matches only the empty text.
std::string integer_regex(std::optional<int64_t> least, std::optional<int64_t> most);
// With up to six decimals.
std::string decimal_regex(std::optional<double> low, std::optional<double> high, bool excludes_low,
                          bool excludes_high);

}  // namespace lathe::grammar
