#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/os/file_set.h"
#include "core/token_id.h"

namespace lathe {

// Bytes [begin, end) of a text.
struct TextSpan {
  size_t begin = 0;
  size_t end = 0;
};

struct Encoding {
  std::vector<TokenId> ids;
  std::vector<TextSpan> spans;  // where each id came from; empty spans for tokens the tokenizer added
};

// Immutable once loaded, so threads may share one.
class Tokenizer {
 public:
  // `path` is a model folder, a tokenizer.json or a SentencePiece model.
  static std::shared_ptr<const Tokenizer> load(const Path& path);
  // From tokenizer.json or tokenizer.model, and the files that go with it.
  static std::shared_ptr<const Tokenizer> load(FileSet files);
  // One token for each byte, then an end-of-text token.
  static std::shared_ptr<const Tokenizer> bytes();

  virtual ~Tokenizer() = default;

  // `add_special` adds what the tokenizer puts around plain text, such as BOS. Rendered chats go without.
  virtual Encoding encode(std::string_view text, bool add_special) const = 0;

  // The raw bytes of one token, which may be part of a character. A tokenizer that puts a space before its
  // input drops it again from a token that `starts_text`. Ids with no token give nothing.
  virtual std::string token_bytes(TokenId id, bool starts_text) const = 0;

  virtual std::optional<TokenId> find(std::string_view token) const = 0;
  virtual bool is_special(TokenId id) const = 0;
  // One more than the largest id.
  virtual int64_t size() const = 0;
  virtual std::optional<TokenId> bos() const = 0;
  virtual std::optional<TokenId> eos() const = 0;

  // The files from which transformers, and load(), get this tokenizer and its chat template back.
  virtual const FileSet& files() const = 0;
  // Writes files(). Those of another tokenizer are removed, or they would be loaded in this one's place.
  void save(const Path& folder) const;
  // Every file that save() may write or remove.
  static std::vector<Path> file_names();

  // Valid UTF-8, special tokens included; broken characters become U+FFFD.
  std::string decode(std::span<const TokenId> ids) const;
};

}  // namespace lathe
