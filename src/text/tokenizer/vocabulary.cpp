#include "text/tokenizer/vocabulary.h"

#include <array>
#include <bit>
#include <charconv>

#include "core/error.h"
#include "text/utf8.h"

namespace lathe {
namespace {

// Far above any real vocabulary; it stops one stray id from taking gigabytes.
constexpr int64_t kMaxTokens = 1 << 24;

struct ByteAlphabet {
  std::array<std::string, 256> spellings;
  std::array<std::optional<char>, 256 + 68> bytes;  // by code point

  ByteAlphabet() {
    char32_t next_stand_in = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
      const char32_t code = printable ? byte : next_stand_in++;
      append_character(spellings[byte], code);
      bytes[code] = static_cast<char>(byte);
    }
  }
};

const ByteAlphabet& byte_alphabet() {
  static const ByteAlphabet kAlphabet;
  return kAlphabet;
}

}  // namespace

void Vocabulary::add(std::string_view token, int64_t id) {
  if (id < 0 || id >= kMaxTokens)
    fail_input("token '{}' has id {}, outside 0 to {}", token, id, kMaxTokens - 1);
  if (id >= size()) spans_.resize(id + 1);
  if (spans_[id].size > 0) fail_input("tokens '{}' and '{}' share id {}", this->token(id), token, id);
  if (token.empty()) return;
  if (2 * spans_.size() > slots_.size()) {
    std::vector<TokenId> old(std::bit_ceil(4 * spans_.size()), kFree);
    old.swap(slots_);
    for (const TokenId other : old) {
      if (other != kFree) slots_[slot_of(this->token(other))] = other;
    }
  }
  spans_[id] = {static_cast<uint32_t>(text_.size()), static_cast<uint32_t>(token.size())};
  text_ += token;
  slots_[slot_of(token)] = static_cast<TokenId>(id);
}

std::optional<TokenId> Vocabulary::find(std::string_view token) const {
  const TokenId id = slots_[slot_of(token)];
  return id == kFree ? std::nullopt : std::optional(id);
}

std::string_view Vocabulary::token(TokenId id) const {
  if (id < 0 || id >= size()) return {};
  return {text_.data() + spans_[id].begin, spans_[id].size};
}

size_t Vocabulary::slot_of(std::string_view token) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = std::hash<std::string_view>()(token) & mask;
  while (slots_[slot] != kFree && this->token(slots_[slot]) != token) slot = (slot + 1) & mask;
  return slot;
}

std::string_view byte_level_spelling(uint8_t byte) { return byte_alphabet().spellings[byte]; }

std::optional<std::string> byte_level_bytes(std::string_view token) {
  const auto& table = byte_alphabet().bytes;
  std::string bytes;
  for (size_t at = 0; at < token.size();) {
    const Character character = character_at(token, at);
    if (character.code >= table.size() || !table[character.code]) return std::nullopt;
    bytes += *table[character.code];
    at += character.size;
  }
  return bytes;
}

std::string fallback_spelling(uint8_t byte) { return fmt::format("<0x{:02X}>", byte); }

std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace lathe
