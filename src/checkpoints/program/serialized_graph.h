#pragma once

#include <string>

#include "core/json_fwd.h"
#include "models/architecture.h"

// A model's instructions as JSON, for program files. They say nothing of a device, a batch or a length. Each
// has an "op" and one result, and names its operands by the numbers of earlier instructions.
namespace lathe {

// The graph has no adapter.
Json serialize_graph(const Architecture& architecture);

// Checks every operand, width and attribute. Errors name `file` and the instruction.
Architecture read_serialized_graph(const Json& instructions, int64_t context_length, const std::string& file);

}  // namespace lathe
