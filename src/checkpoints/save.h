#pragma once

#include "checkpoints/hf/hf.h"
#include "models/saved_tensors.h"

namespace lathe {

// Refuses a folder whose contents a model or an adapter saved there would replace, unless it `may_replace`
// them, or be confused with.
void check_result_folder(const Path& folder, bool adapter, bool may_replace);

}  // namespace lathe
