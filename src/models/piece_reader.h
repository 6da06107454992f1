#pragma once

#include "core/tensor.h"
#include "core/threads.h"
#include "formats/stored_tensor.h"
#include "graph/parameter.h"

namespace lathe {

// Fills `to` with the rectangle of `piece` that starts at its `row` and `col`, and reads no more of `tensor`
// than that takes. `piece` belongs to the whole `parameter`. Of a stack of experts, it takes whole experts.
void read_piece(const Parameter& parameter, const Piece& piece, const StoredTensor& tensor, int64_t row,
                int64_t col, const Tensor& to, ThreadPool& threads);

}  // namespace lathe
