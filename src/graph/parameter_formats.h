#pragma once

#include "graph/parameter.h"
#include "quant/row_formats.h"

namespace lathe {

// The segments of a parameter that is in blocks, or null for any other. Pieces in one format share a segment.
const RowFormats* row_formats_of(const Parameter& parameter);

}  // namespace lathe
