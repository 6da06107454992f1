#pragma once

#include <string>

#include "core/os/files.h"

namespace lathe {

// What the environment says, read as huggingface_hub reads it.
struct HubSettings {
  Path cache;
  std::string endpoint;  // without a final slash
  std::string token;
  std::string ca_file;
  std::string ca_folder;
  double metadata_timeout = 0;  // seconds
  double download_timeout = 0;
  bool offline = false;
  bool symlinks = true;
  bool progress = true;

  static HubSettings from_environment();
};

}  // namespace lathe
