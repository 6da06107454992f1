#pragma once

#include <string>
#include <vector>

#include "models/model.h"

namespace lathe {

// Makes each text one token, and gives the model rows for the new ones. A new row starts as the mean of the
// rows of the tokens that spelt the text before. Returns the rows to train: those of `tokens`, and any others
// by which the model grew.
std::vector<TokenId> add_tokens(Model& model, const std::vector<std::string>& tokens);

}  // namespace lathe
