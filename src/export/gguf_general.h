#pragma once

#include "formats/gguf.h"
#include "formats/gguf_reader.h"
#include "models/model.h"

namespace lathe {

// Adds the name, and those of the `general` keys of `base` that the file lacks, such as its licence. `base`
// is the GGUF file that the model came from, or null.
void add_general_keys(GgufFile& file, const Model& model, const Path& out, const GgufContents* base);

}  // namespace lathe
