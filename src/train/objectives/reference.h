#pragma once

#include "models/model.h"

namespace lathe {

// The model as it was before training, over the same frozen weights. New LoRA layers are left out, because
// they start at zero. Every other trained parameter is replaced by a frozen copy of its initial values. The
// copies follow the model's parameters, so a session made from this graph's list runs both.
Graph reference_graph(const Model& model);

}  // namespace lathe
