#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/backend.h"

namespace lathe::cuda {

bool is_built();

// True if there is a GPU, or a driver that cannot tell.
bool may_have_gpu();
// Empty if there is no driver.
std::vector<std::string> list_devices();

// Of the runtime, the driver and cuDNN, in words.
std::string versions();
// What LATHE_CUDA_DISABLE may list.
std::vector<std::string> fast_path_names();

// Makes a GPU the calling thread's current one, by default the one that open() takes. Returns the one before.
int switch_gpu(std::optional<int> index = {}) noexcept;

// Opens the visible GPU that local_rank() names, or throws an InputError that says what is missing.
std::unique_ptr<Backend> open(bool deterministic);

}  // namespace lathe::cuda
