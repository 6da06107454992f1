#pragma once

#include "core/tensor.h"

namespace lathe {

// The type and layout in which an instruction reads a parameter.
struct Form {
  DType dtype = DType::f32;
  Layout layout = Layout::plain;
  const RowFormats* formats = nullptr;  // with DType::blocks

  bool operator==(const Form&) const = default;
};

// How a weight is multiplied: x * weight^T, dy * weight, or as one of LoRA's two.
enum class WeightUse : uint8_t { matmul, backward_matmul, low_rank };

}  // namespace lathe
