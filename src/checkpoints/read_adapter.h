#pragma once

#include <string>

#include "adapters/adapter_files.h"

namespace lathe {

// `name` is a folder, a hub name or a file of lit-llama.
AdapterFiles read_adapter(const std::string& name);

}  // namespace lathe
