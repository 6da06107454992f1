#pragma once

#include <optional>

#include "chat/text_format.h"

namespace lathe {

// The special token with which the template closes an answer. Base models often list another as their EOS.
std::optional<TokenId> end_of_turn(const TextFormat& text);

}  // namespace lathe
