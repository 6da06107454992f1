#pragma once

#include <optional>
#include <string>

#include "generate/constraint/grammar/conjunction.h"
#include "generate/constraint/grammar/ebnf.h"

namespace lathe::grammar {

// The numbers in the range that the schemas give, or only the integers. Nothing if none can be written.
std::optional<std::string> write_numbers(Ebnf& ebnf, const Conjunction& schemas, bool only_integers);

// Whether write_multiples() can write those of `step` within that range.
bool can_write_multiples(const Conjunction& schemas, const Json& step);
std::optional<std::string> write_multiples(Ebnf& ebnf, const Conjunction& schemas, const Json& step);

}  // namespace lathe::grammar
