#pragma once

#include "server/requests/completion.h"
#include "server/requests/parameters.h"

namespace lathe::server {

// Reads every option of add_generation_fields(), and the others that all kinds of completion share, into a
// request that has its model. Throws ApiError.
void read_sampling(Parameters& parameters, Api api, Request& request);

}  // namespace lathe::server
