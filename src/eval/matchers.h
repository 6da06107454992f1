#pragma once

#include <optional>
#include <string_view>

// Whether a model's answer agrees with the reference. Reasoning, such as a <think> block, is not part of
// either.
namespace lathe {

// The same text, apart from the white space around it.
bool matches_exactly(std::string_view answer, std::string_view reference);

// The number that an answer arrives at: the one after "####" as in GSM8K, or else the one in the last
// \boxed{}, or else the last in the text. It may have a sign, thousands separators, decimals or a
// denominator.
std::optional<long double> final_number(std::string_view answer);

// Both have a final number, and they are equal.
bool matches_number(std::string_view answer, std::string_view reference);

}  // namespace lathe
