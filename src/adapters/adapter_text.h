#pragma once

#include "models/model.h"

namespace lathe {

// Gives the model the tokenizer, chat template and end token that are saved in an adapter's folder. What the
// folder lacks stays the base's. Returns whether it holds more than a prompt style.
bool use_adapter_text(Model& model, const Path& folder);

}  // namespace lathe
