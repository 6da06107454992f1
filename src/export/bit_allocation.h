#pragma once

#include <span>

#include "models/model.h"
#include "quant/quantization.h"

namespace lathe {

// Moves bits between the linear layers of a model that is marked with the formats of `mix`, to where they
// lower the loss on `batches` most. The layers take no more bytes than before. It runs the whole model in 4
// bits, forward and backward, and leaves the formats as they are, with a note, if that does not fit.
void allocate_bits(Model& model, Quantization mix, std::span<const Batch> batches, DeviceContext& device);

}  // namespace lathe
