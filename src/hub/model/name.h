#pragma once

#include <string>

#include "hub/repository.h"
#include "hub/settings.h"

namespace lathe {

// owner/model[/subfolder][@revision]
struct HubName {
  HubRepository repository;
  std::string subfolder;  // empty, or with a final slash
  std::string revision;
};

// Throws InputError if `name` is no hub name, or is more likely a mistyped path.
HubName parse_hub_name(const std::string& name, const HubSettings& settings);

}  // namespace lathe
