#pragma once

#include <optional>
#include <span>
#include <string>

#include "generate/constraint/grammar/notation.h"

namespace lathe::grammar {

// An array of some of `values`, none of them twice. Up to eight may come in any order, and more only in their
// own. Nothing if there are too few.
std::optional<std::string> write_set(Ebnf& ebnf, const Notations& notations, const Notation& notation,
                                     std::span<const Json* const> values, Counts counts);

}  // namespace lathe::grammar
