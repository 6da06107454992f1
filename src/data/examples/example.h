#pragma once

#include <cstdint>
#include <vector>

#include "core/token_id.h"

namespace lathe {

// One training sequence.
struct Example {
  std::vector<TokenId> ids;
  std::vector<bool> trained;        // trained[i]: predicting ids[i] counts toward the loss; never true at 0
  int64_t line = 0;                 // where its row starts in the file
  std::vector<float> weights = {};  // multiply each token's gradient; empty for all 1
  int64_t row = -1;                 // counts the rows of all files, for examples that come from one
};

}  // namespace lathe
