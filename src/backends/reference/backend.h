#pragma once

#include <memory>

#include "backends/backend.h"

namespace lathe::reference {

// Plain loops in double precision: the specification that the tuned backends are tested against.
std::unique_ptr<Backend> open();

}  // namespace lathe::reference
