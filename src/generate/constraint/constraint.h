#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "generate/constraint/matcher/matcher.h"
#include "generate/sampling/sampling.h"

namespace lathe {

// What limits the next token of one sample: its grammar, min_tokens and logit_bias. A copy goes on by itself.
class Constraint {
 public:
  Constraint() = default;
  // Never waits: a new grammar is compiled on another thread. Throws InputError.
  Constraint(const Sampling& sampling, const Model& model, std::span<const TokenId> prompt, bool starts_text,
             std::span<const TokenId> extra_stop_tokens = {});
  Constraint(const Constraint& other) { *this = other; }
  Constraint& operator=(const Constraint& other);
  Constraint(Constraint&&) = default;
  Constraint& operator=(Constraint&&) = default;
  ~Constraint() = default;

  // Both throw InputError if the grammar was refused. The methods below them wait if they have to.
  bool is_ready() const;
  void wait() const;

  // Moves past a token. If the grammar does not allow it, this is false and nothing changes.
  bool accept(TokenId token);
  // Takes back that many accepted tokens.
  void rollback(int64_t tokens);

  // Sets bit t % 32 of word t / 32 for each token t that may come next. False, with `mask` untouched, if all
  // may. Throws InputError if none may.
  bool fill_mask(std::span<uint32_t> mask);
  std::span<const TokenBias> biases() const;

 private:
  struct Rules;

  grammar::Matcher& matcher();
  bool is_complete();
  void fill_from_grammar(std::span<uint32_t> mask);

  std::shared_ptr<const Rules> rules_;         // null if nothing is limited
  std::unique_ptr<grammar::Matcher> matcher_;  // made on first use
  std::vector<uint8_t> steps_;                 // of the matcher, for each accepted token
};

}  // namespace lathe
