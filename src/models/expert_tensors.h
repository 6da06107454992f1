#pragma once

#include "models/weights.h"

// The ways in which checkpoints hold a layer's experts.
namespace lathe {

// A stack of experts as separate tensors, such as "mlp.experts.3.gate_proj.weight", in the order of its rows.
std::vector<Piece> pieces_of_experts(const Piece& stack);

// Replaces such tensors, and gpt-oss's blocks of MXFP4, by views that have the names and shapes of the
// stacks. Each stack notes how it was stored, so that it is saved in the same way.
void stack_experts(std::span<Parameter> parameters, NamedTensors& tensors);

}  // namespace lathe
