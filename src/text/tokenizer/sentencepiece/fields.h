#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace lathe {

// The fields of a SentencePiece model that the library's installed header does not expose.
struct SentencePieceFields {
  struct Entry {
    float score = 0;
    uint64_t type = 1;
  };

  enum class Damage : uint8_t { none, in_normalizer, elsewhere };

  // Whether it does more to a text than mark its spaces.
  bool normalizes() const { return trims_spaces || !character_map.empty(); }

  std::vector<Entry> pieces;
  std::string_view character_map;  // its normalization rules, inside the model's bytes
  bool is_bpe = false;
  bool trims_spaces = true;
  Damage damage = Damage::none;  // where the bytes stop being a protocol buffer
};

// Any bytes are safe to read. The result has meaning only for a model that the library accepts.
SentencePieceFields read_sentencepiece_fields(std::string_view bytes);

}  // namespace lathe
