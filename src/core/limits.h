#pragma once

#include <cstdint>
#include <string>

#include "core/os/files.h"

// Bounds that several readers share. docs/limits.md lists these and the others.
namespace lathe {

// Configs, indexes and tokenizers. The largest real ones have about 35 MB.
inline constexpr int64_t kLargestSettingsFile = 256 << 20;
// Each takes up to 100 bytes once it is parsed.
inline constexpr int64_t kMaxJsonValues = 16'000'000;

// Like read_file(), but throws InputError rather than hold more than `most_bytes`.
std::string read_small_file(const Path& path, int64_t most_bytes = kLargestSettingsFile);

}  // namespace lathe
