#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/os/files.h"

namespace lathe {

enum class DatasetSplit : uint8_t { train, validation, test };

// Whether `uri` starts with hf://.
bool is_hub_dataset(const std::string& uri);

// The files that hf://datasets/OWNER/NAME[@REVISION][/PATH] means, in order, fetched into the standard cache.
// PATH is a file, a glob, a config, a split, CONFIG/SPLIT or a folder. `split` is the one to prefer where
// PATH leaves a choice. Notes what was chosen; throws InputError, listing the choices, if that is unclear.
std::vector<Path> fetch_dataset(const std::string& uri, DatasetSplit split);

}  // namespace lathe
