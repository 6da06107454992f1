#pragma once

#include <string>

#include "models/model.h"

namespace lathe {

// Whether a short chat, or a text where there is no template, gives the same tokens in both.
bool have_same_prompts(const TextFormat& a, const TextFormat& b);

// Compares a model that was read back from an export with its source, on a short chat, and returns a line
// with the result. It warns if their tokens differ. It holds only a part of one model at a time.
std::string compare_with_source(const Model& exported, const Model& source, DeviceContext& device);

}  // namespace lathe
