#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Parts of SentencePiece models.
namespace lathe {

// A field of a protocol buffer that holds bytes or a message.
inline std::string proto_field(int number, const std::string& bytes) {
  std::string field{static_cast<char>(number << 3 | 2)};
  size_t size = bytes.size();
  for (; size >= 128; size >>= 7) field += static_cast<char>(size | 128);
  return field + static_cast<char>(size) + bytes;
}

// Normalization rules that turn "c" into "b". In their trie, the root's base is 1 and that of "c" is 2.
inline std::string character_map_of_c_to_b() {
  constexpr uint32_t kUnits = 256, kValue = 0x80000000, kEndsRule = 0x100, kNode = 1 ^ 'c';
  std::vector<uint32_t> words(kUnits, kValue);
  words[0] = 1 << 10 | 0xff;
  words[kNode] = (kNode ^ 2) << 10 | kEndsRule | 'c';
  words.insert(words.begin(), 4 * kUnits);
  return std::string(reinterpret_cast<const char*>(words.data()), 4 * words.size()) + 'b' + '\0';
}

}  // namespace lathe
