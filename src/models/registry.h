#pragma once

#include <string_view>

#include "models/architecture.h"
#include "models/config.h"
#include "models/description.h"

namespace lathe {

struct Family {
  std::string_view model_type;  // in config.json
  // Refuses, by name, any setting that would change the result and is not supported.
  Architecture (*build)(const Config& config);
};

// Builds the model with the family that its "model_type" names.
Architecture read_architecture(const Config& config);

}  // namespace lathe
