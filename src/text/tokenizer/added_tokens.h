#pragma once

#include "text/tokenizer/stages/splitters.h"
#include "text/tokenizer/tokenizer.h"

namespace lathe {

// The tokenizer with more added tokens, of which only `content` and `special` count. They get the next free
// ids, unless the vocabulary has their spelling. Its files give transformers the same ids.
std::shared_ptr<const Tokenizer> with_added_tokens(const Tokenizer& tokenizer,
                                                   std::vector<AddedToken> tokens);

}  // namespace lathe
