#pragma once

#include <string>
#include <vector>

#include "core/json_fwd.h"

// Tools and calls, from the spellings of datasets and clients into the one that templates expect.
namespace lathe {

// Takes a list, a list in a string, or null. Null if there are none.
Json standard_tools(const Json& written);

// Takes a call or a list of them, either of which may be in a string. `tools` is standard. `losses` gains a
// sentence for each thing that is left out.
Json standard_calls(const Json& written, const Json& tools, std::vector<std::string>& losses);

// Without the members that are null, at any depth.
Json without_nulls(const Json& value);

}  // namespace lathe
