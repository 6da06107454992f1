#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Reading the words that a user typed.
namespace lathe {

struct Range {
  double least = 0;
  double most = 1e9;
};

constexpr Range kPositive{1}, kShare{0, 1}, kBelowOne{0, 0.999999}, kAboveZero{1e-30};
// Bounds sizes that multiply into memory requests.
constexpr Range kSize{1, 1 << 24};
constexpr Range kSamples{0, 1e15};

// Errors name the flag.
int64_t parse_whole(const std::string& name, const std::string& text, Range range);
uint64_t parse_unsigned(const std::string& name, const std::string& text);
double parse_real(const std::string& name, const std::string& text, Range range);

// " Did you mean X?" for the closest of `known`, or nothing if none is close.
std::string suggestion(const std::string& typed, const std::vector<std::string>& known);

}  // namespace lathe
