#pragma once

#include "formats/stored_tensor.h"

namespace lathe {

// Whether the file starts as one that torch.save() wrote.
bool is_torch_file(const Path& path);

// Maps a file that torch.save() wrote, as a ZIP or in the older stream format, after checking every size and
// offset. It runs no code, and refuses by name any object but tensors and plain containers.
// Tensors are named by their keys and indexes, joined with dots: {"model": {"a": t}} gives "model.a". Numbers
// and strings are skipped.
TensorFiles read_torch_file(const Path& path);

}  // namespace lathe
