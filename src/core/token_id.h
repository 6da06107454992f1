#pragma once

#include <cstdint>

namespace lathe {

using TokenId = int32_t;

}  // namespace lathe
