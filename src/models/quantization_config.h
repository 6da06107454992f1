#pragma once

#include <cstdint>
#include <vector>

#include "models/config.h"

namespace lathe {

// How another tool quantized a folder's weights, by the "quantization_config" of its config.json.
struct QuantizationConfig {
  // `packed` is compressed-tensors' 4-bit format. gpt-oss's MXFP4 needs no settings, and counts as none.
  enum class Method : uint8_t { none, gptq, gptq_v2, awq, packed, fp8 };
  // The weights that share a scale.
  struct Group {
    int64_t rows = 1, cols = 1;
  };

  Method method = Method::none;
  std::vector<Group> groups = {};  // beside a whole row and a whole tensor. Layers may differ
};

// Refuses by name a variant that Lathe does not read.
QuantizationConfig read_quantization_config(const Config& config);

}  // namespace lathe
