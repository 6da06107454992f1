#pragma once

#include "core/options/fields.h"
#include "runtime/device_context.h"

namespace lathe {

void add_device_fields(Fields& fields, DeviceOptions& options);

}  // namespace lathe
