#pragma once

#include <memory>

#include "backends/backend.h"

namespace lathe {

// For planning on a machine without a GPU. It has the CUDA backend's dtypes and layouts and `memory` bytes,
// but it knows no kernel's workspace, and throws if it is asked to allocate or run anything.
std::unique_ptr<Backend> describe_generic_gpu(int64_t memory);

}  // namespace lathe
