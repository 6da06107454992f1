#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/threads.h"
#include "text/tokenizer/tokenizer.h"

namespace lathe {

// Encodes the start of a longer text. It gets a BOS if the tokenizer adds one, but no end token.
Encoding encode_opening(const Tokenizer& tokenizer, std::string_view text);

// Gives the ids of encode_opening() for a text that arrives in blocks, on several threads. It holds little
// more than a block, or than the longest word.
class LongTextEncoder {
 public:
  LongTextEncoder(const Tokenizer& tokenizer, ThreadPool& threads)
      : tokenizer_(tokenizer), threads_(threads) {}

  // Returns the ids that no later text can change. Blocks hold whole characters.
  std::vector<TokenId> add(std::string_view block, bool is_last);

 private:
  // Two neighbouring tokens, and where the second starts. Offsets count from the start of the whole text.
  struct Boundary {
    TokenId before = 0;
    TokenId after = 0;
    size_t offset = 0;
    bool operator==(const Boundary&) const = default;
  };

  // The tokens that start in [begin, end).
  struct Chunk {
    size_t begin = 0;
    size_t end = 0;
    std::vector<TokenId> ids;
    std::optional<Boundary> opening;
    std::optional<Boundary> closing;
  };

  size_t text_end() const { return dropped_ + text_.size(); }
  size_t character_start(size_t at) const;
  Chunk encode_chunk(size_t begin, size_t end) const;
  void join(Chunk next, std::vector<TokenId>& ids);

  const Tokenizer& tokenizer_;
  ThreadPool& threads_;
  std::string text_;
  size_t dropped_ = 0;  // bytes before text_
  size_t cut_ = 0;      // where the next chunk begins
  Chunk held_;          // until a neighbour confirms its end
};

// The same for a text that is all in memory.
std::vector<TokenId> encode_long_text(const Tokenizer& tokenizer, std::string_view text, ThreadPool& threads);

// Encodes text that follows other text, so without the prefix space that some tokenizers add.
Encoding encode_continuation(const Tokenizer& tokenizer, std::string_view text);

}  // namespace lathe
