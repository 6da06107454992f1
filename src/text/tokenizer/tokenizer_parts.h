#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "text/tokenizer/stages/bpe.h"
#include "text/tokenizer/stages/splitters.h"
#include "text/tokenizer/stages/stage.h"
#include "text/tokenizer/tokenizer_config.h"
#include "text/tokenizer/vocabulary.h"

namespace lathe {

// How a token's spelling turns back into bytes.
struct Detokenizer {
  bool byte_level = false;
  bool byte_fallback = false;
  std::vector<std::pair<std::string, std::string>> replacements;
  bool adds_space = false;  // before every token
  bool drops_first_space = false;
};

// For vocabularies of SentencePiece's kind.
inline Detokenizer space_mark_decoder(bool drops_first_space) {
  return {.byte_fallback = true,
          .replacements = {{std::string(kSpaceMark), " "}},
          .drops_first_space = drops_first_space};
}

// What every file format is parsed into.
struct TokenizerParts {
  std::shared_ptr<const Vocabulary> vocabulary;
  std::vector<AddedToken> added_tokens;  // the file's own
  StageList normalizers;
  StageList pre_tokenizers;
  std::shared_ptr<const Stage> model;
  Detokenizer decoder;
  std::vector<TokenId> before_text;  // from the post-processor
  std::vector<TokenId> after_text;
  bool takes_any_bytes = false;  // no stage needs its text to be UTF-8
};

// Each reader may complete `config` with what the file itself tells, and throws InputError naming `file`.
TokenizerParts read_tokenizer_json(std::string_view text, const std::string& file, TokenizerConfig& config);
TokenizerParts read_sentencepiece(std::string_view bytes, const std::string& file, TokenizerConfig& config);

// From a tokenizer.json whose vocabulary and merges have been taken out.
TokenizerParts tokenizer_parts_of(const Json& file, const std::shared_ptr<const Vocabulary>& vocabulary,
                                  const MergeList& merges, TokenizerConfig& config);

// Writing a tokenizer.json takes longer than loading one, so `make_json` is called only if files() is.
std::shared_ptr<const Tokenizer> tokenizer_with_later_json(TokenizerParts parts, TokenizerConfig config,
                                                           FileSet files,
                                                           std::function<std::string()> make_json);

// A tokenizer.json with one token for each byte, then <|endoftext|>.
std::string byte_tokenizer_json();

}  // namespace lathe
