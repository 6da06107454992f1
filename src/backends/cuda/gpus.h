#pragma once

#include <string>

#include "backends/cuda/runtime/context.h"

// Finding the visible GPUs and reading their properties.
namespace lathe::cuda {

// The CUDA version that the driver supports, such as 12030 for 12.3, or 0 if there is no driver.
int driver_version();

// At least one. Otherwise it throws an InputError that says what is missing.
int count_gpus();

int attribute(cudaDeviceAttr name, int device);
cudaDeviceProp properties_of(int device);
Device device_of(int index, const cudaDeviceProp& gpu);
// Such as "NVIDIA H100, sm_90, 79.2 GiB".
std::string title_of(const cudaDeviceProp& p);

}  // namespace lathe::cuda
