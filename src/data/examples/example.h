#pragma once

#include <cstdint>
#include <vector>

#include "core/token_id.h"

namespace lathe {

// One training sequence.
struct Example {
  std::vector<TokenId> ids;
  std::vector<bool> trained;  // trained[i]: predicting ids[i] counts toward the loss; never true at 0
  int64_t line = 0;           // where its row starts in the file
};

}  // namespace lathe
