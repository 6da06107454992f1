#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace lathe {

// What a SentencePiece model says, and the library's installed header does not tell.
struct SentencePieceFields {
  struct Entry {
    float score = 0;
    uint64_t type = 1;
  };

  std::vector<Entry> pieces;
  std::string_view character_map;  // its normalization rules, inside the model's bytes
  bool is_bpe = false;
  bool normalizes = false;  // does more to a text than mark its spaces
};

// Any bytes are safe to read. The result has meaning only for a model that the library accepts.
SentencePieceFields read_sentencepiece_fields(std::string_view bytes);

}  // namespace lathe
