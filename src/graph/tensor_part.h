#pragma once

#include <vector>

#include "graph/parameter.h"

namespace lathe {

// The parameter that holds these stripes of `whole`.
Parameter make_part(const Parameter& whole, TensorPart::Axis axis, std::vector<Stripe> stripes);

// Copies a part's elements out of the dense `whole`. Both are in host memory.
void take_part(const Parameter& parameter, const void* whole, void* to, int64_t element_bytes);

}  // namespace lathe
