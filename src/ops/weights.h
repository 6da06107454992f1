#pragma once

#include "core/tensor.h"

namespace lathe {

// The type and layout in which an instruction reads a parameter.
struct Form {
  DType dtype = DType::f32;
  Layout layout = Layout::plain;

  bool operator==(const Form&) const = default;
};

enum class WeightUse : uint8_t { matmul, backward_matmul, low_rank };

}  // namespace lathe
