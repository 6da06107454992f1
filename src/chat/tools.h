#pragma once

#include "core/json_fwd.h"

// Tools and calls, from the spellings of datasets and clients into the one that templates expect.
namespace lathe {

// Takes a list, a list in a string, or null. Null if there are none.
Json standard_tools(const Json& written);

// Takes a call or a list of them, either of which may be in a string. `tools` is standard.
Json standard_calls(const Json& written, const Json& tools);

}  // namespace lathe
