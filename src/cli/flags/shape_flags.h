#pragma once

#include "cli/flags/flags.h"
#include "train/jobs/pretrain.h"

namespace lathe::cli {

// --arch, and the flags that size it or replace its parts.
void add_shape_flags(Flags& flags, Shape& shape);
// After parsing: takes `shape` as the model if any of those flags was given.
void resolve_shape_flags(const Flags& flags, const Shape& shape, PretrainOptions& options);

}  // namespace lathe::cli
