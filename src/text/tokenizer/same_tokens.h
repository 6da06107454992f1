#pragma once

#include <algorithm>
#include <optional>

#include "text/tokenizer/tokenizer.h"

namespace lathe {

// The first id to which the two give different texts. Special tokens are left out, because models of one
// family often name their spare ones differently. Nothing if either tokenizer is null.
inline std::optional<TokenId> first_differing_token(const Tokenizer* a, const Tokenizer* b) {
  if (!a || !b) return {};
  for (TokenId id = 0; id < std::min(a->size(), b->size()); ++id) {
    if (!a->is_special(id) && !b->is_special(id) && a->token_bytes(id, false) != b->token_bytes(id, false))
      return id;
  }
  return {};
}

}  // namespace lathe
