#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "generate/constraint/grammar/characters.h"

namespace lathe::grammar {

constexpr int64_t kUnbounded = INT32_MAX;

struct Counts {
  int64_t least = 0, most = kUnbounded;
};

struct RegexItem;
using RegexBranch = std::vector<RegexItem>;  // one after the other
using Regex = std::vector<RegexBranch>;      // alternatives

// A character or a group, with how often it is repeated.
struct RegexItem {
  Characters characters;
  Regex group;  // empty for a character
  Counts counts{1, 1};
};

enum class Anchoring : uint8_t {
  whole,
  // As a schema's "pattern": any text may follow ^abc, or come before abc$. With no anchor it is read as
  // whole.
  search,
};

// Reads what ECMAScript, Python and Rust agree on. Where they differ, as on whether \W matches é, it takes
// the characters that all of them match. Throws InputError with the cause alone.
Regex parse_regex(std::string_view expression, Anchoring anchoring);

// Narrows the repeats so that every match has such a length, in characters. False if that takes more than
// this.
bool limit_length(Regex& regex, Counts length);

}  // namespace lathe::grammar
