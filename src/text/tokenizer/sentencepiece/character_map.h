#pragma once

#include <string_view>

namespace lathe {

// Whether every search of a SentencePiece model's table of normalization rules stays inside it. The library
// follows the table's offsets unchecked.
bool is_sound_character_map(std::string_view map);

}  // namespace lathe
