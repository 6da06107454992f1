#pragma once

#include <string>
#include <vector>

#include "text/pattern.h"
#include "text/tokenizer/stages/stage.h"

// Stages that cut the text into pieces.
namespace lathe {

// What becomes of the matches of a pattern.
enum class SplitBehavior { removed, isolated, merged_with_previous, merged_with_next, contiguous };

// `invert` swaps the roles of the matches and the text between them.
std::shared_ptr<const Stage> splitter(Pattern pattern, SplitBehavior behavior, bool invert = false);

// A token that is found in the text as a whole, before the model sees it.
struct AddedToken {
  std::string content;
  TokenId id = -1;
  bool special = true;
  bool normalized = false;  // looked for after the normalizers, not before
  bool lstrip = false;      // swallows the white space on its left
  bool rstrip = false;
  bool single_word = false;  // not found inside a word
};

// Cuts out the leftmost token, and the longest of those, again and again.
std::shared_ptr<const Stage> added_token_splitter(std::vector<AddedToken> tokens);

}  // namespace lathe
