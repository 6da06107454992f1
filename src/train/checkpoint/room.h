#pragma once

#include "train/run.h"

namespace lathe {

// Throws if --out cannot be written to, or has no room for the result and for one checkpoint of those that
// were asked for. Warns if it may run out of room later.
void check_room(const RunOptions& options, int64_t trained_parameters, bool adapter, bool validates,
                int ranks);

}  // namespace lathe
