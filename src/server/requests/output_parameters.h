#pragma once

#include "generate/constraint/options.h"
#include "server/requests/parameters.h"

// The parameters that constrain an answer. All of these throw ApiError.
namespace lathe::server {

// An object with a "type": response_format, or text.format of /v1/responses.
void read_format(Parameters format, ConstraintOptions& constraint);

// vLLM's structured_outputs, and its older guided_json, guided_regex and guided_choice.
void read_structured_outputs(Parameters& parameters, ConstraintOptions& constraint);

// Reads tool_choice and parallel_tool_calls. It clears `tools` if the choice is "none".
void read_tool_choice(Parameters& parameters, Json& tools, ConstraintOptions& constraint);

}  // namespace lathe::server
