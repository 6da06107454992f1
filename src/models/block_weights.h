#pragma once

#include "models/weights.h"

// Parameters whose pieces are held in block formats.
namespace lathe {

// Sets the formats of a parameter's pieces to those of their tensors, if any of them is in blocks and the ops
// that read the parameter take blocks. Otherwise it clears them, and blocks are unpacked as they are read.
void take_block_formats(Parameter& parameter, const NamedTensors& tensors);

// Replaces a piece's tensor by floating-point values. If it was in blocks, the new one is not rounded to
// them.
void replace_tensor(Parameter& parameter, NamedTensors& tensors, const std::string& name,
                    StoredTensor tensor);

// Hands over the blocks of each piece as its tensor has them. A piece whose tensor is in another format, or
// absent, is encoded from what `values` gives.
void give_blocks(const Parameter& parameter, const NamedTensors& tensors,
                 const ParameterSource::Values& values, ThreadPool& threads,
                 const ParameterSource::TakeBlocks& take);

}  // namespace lathe
