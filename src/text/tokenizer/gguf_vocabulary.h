#pragma once

#include <map>
#include <string>
#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace lathe {

// Numbered as in GGUF and in SentencePiece's models.
enum class TokenKind : uint8_t { normal = 1, unknown, control, user_defined, unused, byte };

// A tokenizer as one of the two that llama.cpp has built in: byte-level BPE with a named pre-tokenizer, or
// SentencePiece's BPE.
struct GgufVocabulary {
  struct Token {
    std::string spelling;  // empty for an id that has no token
    TokenKind kind = TokenKind::unused;
    float score = 0;  // SentencePiece merges the highest first
  };

  std::vector<Token> tokens;
  std::string pre_tokenizer;        // empty for SentencePiece
  std::vector<std::string> merges;  // as "LEFT RIGHT", for byte-level BPE
  std::optional<TokenId> unknown, padding;
  std::map<std::string, std::string> chat_templates;  // by name; the usual one is "default"
};

// Refuses a tokenizer that is neither, and warns where some texts will get other ids. `model` is for
// messages.
GgufVocabulary gguf_vocabulary_of(const Tokenizer& tokenizer, const std::string& model);

}  // namespace lathe
