#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace lathe {

// A model's tokens in three flat arrays, which fill several times faster than a map of strings.
class Vocabulary {
 public:
  // Throws InputError if `id` is taken or out of range.
  void add(std::string_view token, int64_t id);

  std::optional<TokenId> find(std::string_view token) const;
  // Empty for an id that has no token.
  std::string_view token(TokenId id) const;
  // One more than the largest id.
  TokenId size() const { return static_cast<TokenId>(spans_.size()); }

 private:
  struct Span {
    uint32_t begin = 0;
    uint32_t size = 0;
  };
  static constexpr TokenId kFree = -1;

  size_t slot_of(std::string_view token) const;

  std::string text_;
  std::vector<Span> spans_;                                         // by id
  std::vector<TokenId> slots_ = std::vector<TokenId>(1024, kFree);  // open addressing; a power of two
};

// Byte-level vocabularies spell each byte as one printable character.
std::string_view byte_level_spelling(uint8_t byte);
// Empty if `token` has a character from outside that alphabet.
std::optional<std::string> byte_level_bytes(std::string_view token);

// Vocabularies with byte fallback spell a byte as <0x0A>.
std::string fallback_spelling(uint8_t byte);
std::optional<char> fallback_byte(std::string_view token);

}  // namespace lathe
