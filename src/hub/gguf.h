#pragma once

#include <string>

#include "core/os/files.h"

// GGUF files on the hub, named as llama.cpp and Ollama name them.
namespace lathe {

// Whether `name` is no local path and has the form OWNER/REPO:TYPE[@REVISION]. TYPE is a part of a file's
// name such as Q4_K_M, in any case, or all of it.
bool is_hub_gguf(const std::string& name);

struct HubGguf {
  Path file;                // the first part, beside any others
  std::string pinned_name;  // it always means this file
};

// Fetches into the standard cache what is missing there.
HubGguf fetch_gguf(const std::string& name);

}  // namespace lathe
