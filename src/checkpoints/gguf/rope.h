#pragma once

#include "checkpoints/gguf/network.h"

// RoPE tables as llama.cpp's settings.
namespace lathe {

// Every family has linear scaling and YaRN with its usual betas.
struct RopeSupport {
  bool divisors = false;        // it also reads a divisor for each frequency, which expresses any scaling
  bool untruncated = false;     // YaRN with "truncate": false is taken, with a warning
  int64_t original_length = 0;  // if set, the file must give this as the original context length
};

// Adds the model's main table and returns its base, or refuses its scaling.
double add_rope(const GgufNetwork& network, const RopeSupport& support = {});

// The base of a table that must not be scaled at all.
double unscaled_base(const GgufNetwork& network, const RopeTableOp& op);

// Adds the table's width, its base and its attention factor, and returns the base. The caller adds divisors.
double add_rope_for_divisors(const GgufNetwork& network);
// By how much each frequency is slower than the base gives.
std::vector<float> rope_divisors(const std::vector<double>& frequencies, double base);

}  // namespace lathe
