#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "data/examples/layout.h"

namespace lathe {

struct WeightedSpan {
  TextSpan bytes;
  float weight = 1;
};

// Tokenizes a row's texts into examples. Of a text far past the cut, it tokenizes only the start, so that
// memory stays near the row's own size.
class ExampleBuilder {
 public:
  // Whether a text gets what the tokenizer puts before plain text.
  enum class Start : uint8_t { opening, continuation, rendered };

  ExampleBuilder(const Tokenizer& tokenizer, int64_t max_length)
      : tokenizer_(tokenizer), max_length_(max_length) {}

  // These two extend the current example. The first `prompt_bytes` get the ids that they would have alone,
  // because sampling starts from those: the model could never generate a token that spans prompt and answer.
  void append(std::string_view text, Start start, size_t prompt_bytes, float weight);
  void append_token(TokenId id, float weight);
  const std::vector<TokenId>& ids() const { return example_.ids; }
  // Returns whether any trained token is left after the cut.
  bool finish_example();

  // Whole examples from a rendered chat: one, and another for each answer whose prompt gets other ids alone
  // than within the text. Returns as finish_example() does.
  bool add_chat(std::string_view text, std::span<const WeightedSpan> answers);

  // For a chat that was not laid out to its end.
  void estimate_length(std::string_view whole_text);
  LaidOutRow& row() { return row_; }

 private:
  Encoding encode(std::string_view text, Start start);
  void append_masked(const Encoding& encoding, size_t first, size_t offset,
                     std::span<const WeightedSpan> answers);
  bool keeps_ids(std::string_view text, const Encoding& whole, size_t prompt_bytes) const;

  const Tokenizer& tokenizer_;
  int64_t max_length_;
  Example example_;
  LaidOutRow row_;
};

}  // namespace lathe
