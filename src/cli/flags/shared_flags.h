#pragma once

#include <string>

#include "cli/flags/flags.h"

// Flags that several commands have, and that no other front end has.
namespace lathe::cli {

// --context, which is 0 until resolve_context() has seen the model.
inline void add_context_flag(Flags& flags, int64_t& context, const std::string& meaning) {
  flags.add("--context", context, {8, kSize.most},
            meaning + " (default: the model's context, from 1024 to 8192)");
}

}  // namespace lathe::cli
