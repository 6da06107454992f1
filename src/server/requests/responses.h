#pragma once

#include "generate/generator.h"
#include "server/requests/chat_prompt.h"

namespace lathe::server {

// Reads what only /v1/responses has. `settings` gets what its answer repeats. Throws ApiError.
ChatPrompt read_response_input(Parameters& parameters, const std::string& body, Request& request,
                               Json& settings);

}  // namespace lathe::server
