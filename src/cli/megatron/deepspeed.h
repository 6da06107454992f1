#pragma once

#include <string>
#include <vector>

#include "cli/flags/flags.h"

namespace lathe::cli {

// What a DeepSpeed config holds beyond the values of flags.
struct DeepSpeedRest {
  int64_t accumulation = 1;          // micro-batches a step, on each rank
  std::vector<std::string> ignored;  // keys that only steer how DeepSpeed would run
};

// Sets the flags that the file has values for. Refuses keys that would change the result.
DeepSpeedRest apply_deepspeed_config(const Path& file, Flags& flags);

}  // namespace lathe::cli
