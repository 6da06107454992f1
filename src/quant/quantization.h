#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace lathe {

// The values of --quantize. After int8 and int4 come GGUF's file types, each a mix of block formats.
enum class Quantization : uint8_t { int8, int4, q8_0, q4_0, iq4_nl, q4_k_m, q5_k_m, q6_k };

// As flags and options spell them.
const std::vector<std::pair<std::string, Quantization>>& quantization_names();
const std::string& name_of(Quantization quantization);

}  // namespace lathe
