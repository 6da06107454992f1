#pragma once

#include "train/rl/grpo_options.h"

namespace lathe {

RunResult grpo(DeviceContext& device, GrpoOptions options);

}  // namespace lathe
