#pragma once

#include <future>
#include <memory>
#include <vector>

#include "generate/constraint/grammar/answer.h"
#include "generate/constraint/matcher/matcher.h"

namespace lathe::grammar {

// Bit t % 32 of word t / 32 stands for token t.
using TokenSet = std::vector<uint32_t>;

inline bool has_token(std::span<const uint32_t> set, TokenId token) {
  return token >= 0 && token / 32 < std::ssize(set) && (set[token / 32] >> (token % 32) & 1) != 0;
}

inline void set_token(std::span<uint32_t> set, TokenId token, bool is_in) {
  if (token < 0 || token / 32 >= std::ssize(set)) return;
  const uint32_t bit = 1u << (token % 32);
  set[token / 32] = is_in ? set[token / 32] | bit : set[token / 32] & ~bit;
}

struct Vocabulary;

struct CompiledGrammar {
  std::shared_ptr<Vocabulary> vocabulary;
  std::unique_ptr<const Matcher> start;
  // Those with text that are not special, and the markers of thoughts and calls.
  TokenSet usable;
  // Those that lose a space as the first token. If it is not empty, the grammar starts with that space.
  TokenSet losing_space;
  bool has_terminator = false;
};

using PendingGrammar = std::shared_future<std::shared_ptr<const CompiledGrammar>>;

// Finds it among the recent ones, or starts a thread that compiles it. Ids from `vocabulary_size` up are
// never allowed.
PendingGrammar compile_grammar(const ConstraintOptions& options, const TextFormat& text,
                               int64_t vocabulary_size, AnswerStart start);

}  // namespace lathe::grammar
