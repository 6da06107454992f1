#pragma once

#include "models/model.h"
#include "models/saved_tensors.h"

namespace lathe {

// Reads a model's weights in f32, each with its LoRA update added. `model` and `threads` must outlive the
// result.
ParameterReader merged_weights(const Model& model, ThreadPool& threads);

}  // namespace lathe
