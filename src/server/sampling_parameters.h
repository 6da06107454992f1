#pragma once

#include "generate/sampling/sampling.h"
#include "server/parameters.h"

namespace lathe::server {

// Reads every option of add_generation_fields() from a request. Throws ApiError.
void read_sampling(Parameters& parameters, bool chat, int64_t& samples, Sampling& sampling);

}  // namespace lathe::server
