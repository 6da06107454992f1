#pragma once

#include <vector>

#include "graph/parameter.h"

namespace lathe {

using Stripes = std::vector<Stripe>;

// How many of the stripes' indices lie below `index`. That is its place in the part, if the part has it.
int64_t held_below(const Stripes& stripes, int64_t index);

Stripes shifted(Stripes stripes, int64_t by);
Stripes scaled(Stripes stripes, int64_t by);
Stripes clipped(const Stripes& stripes, int64_t first, int64_t count);
// In rising order, with neighbours joined.
Stripes united(Stripes a, const Stripes& b);
// The same stripes in each of several blocks, which lie `step` apart.
Stripes repeated(const Stripes& stripes, int64_t times, int64_t step);

// The parameter that holds these stripes of `whole`.
Parameter make_part(const Parameter& whole, TensorPart::Axis axis, Stripes stripes);

// Whether these are the parameters of a graph that split_tensors() has split.
bool has_parts(const std::vector<Parameter>& parameters);

// Copies a part's elements out of the dense `whole`. Both are in host memory.
void take_part(const Parameter& parameter, const void* whole, void* to, int64_t element_bytes);

}  // namespace lathe
