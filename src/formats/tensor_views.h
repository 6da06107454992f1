#pragma once

#include "formats/stored_tensor.h"

// Tensors made of other tensors. Nothing is read or copied until rows are asked for.
namespace lathe {

// A tensor of the type, shape and path of `like`, whose rows come from `recipe`.
StoredTensor made_by(StoredTensor like, TensorRecipe recipe);

// `stored.bytes` run from the first element to the furthest. `strides` count elements.
StoredTensor strided(const StoredTensor& stored, const std::vector<int64_t>& strides, int64_t element_bytes);

StoredTensor row_range(const StoredTensor& whole, int64_t first, int64_t count);

// Matrices of one type and shape, one under another (axis 0) or side by side (axis 1).
StoredTensor joined(const std::vector<StoredTensor>& parts, int axis);

// Within each group of `group` rows, the even rows and then the odd ones. `group` is even and divides the
// rows.
StoredTensor even_rows_first(const StoredTensor& tensor, int64_t group);

}  // namespace lathe
