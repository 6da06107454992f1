#pragma once

#include "core/options/fields.h"
#include "runtime/device_context.h"

namespace lathe {

void add_device_fields(Fields& fields, DeviceOptions& options);
// --tensor-parallel, and for a command that trains, --pipeline-parallel.
void add_parallelism_fields(Fields& fields, Parallelism& parallelism, bool trains);

}  // namespace lathe
