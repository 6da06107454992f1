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
  bool composes = false;                              // texts are first normalized to NFC

  // Only a vocabulary that was read from a file has these.
  std::optional<TokenId> bos, eos;
  bool adds_bos = false, adds_eos = false;
  bool adds_space = false, adds_space_after_special = false;  // in SentencePiece
  bool strips_after_special = false;                          // Phi-3's special tokens swallow white space
};

// Refuses a tokenizer that is neither, and warns where some texts will get other ids. `model` is for
// messages.
GgufVocabulary gguf_vocabulary_of(const Tokenizer& tokenizer, const std::string& model);

// The other direction. The first gives the tokenizer_config.json and the chat templates, for the GGUF file
// `origin`. The tokenizer's files() are those and a tokenizer.json or tokenizer.model.
FileSet gguf_tokenizer_settings(const GgufVocabulary& vocabulary, const Path& origin);
std::shared_ptr<const Tokenizer> tokenizer_of(const GgufVocabulary& vocabulary, FileSet settings);

}  // namespace lathe
