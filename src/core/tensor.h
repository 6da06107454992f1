#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace lathe {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// How the elements of a weight [out, in] lie in memory. Packed layouts are a backend's own.
enum class Layout : uint8_t {
  plain,              // row by row
  packed,             // ready for x * weight^T
  packed_transposed,  // ready for dy * weight
};

struct RowFormats;  // see quant/row_formats.h

// A view of a matrix in a device's memory. A default Tensor stands for an operand that is absent.
struct Tensor {
  void* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // elements from one row to the next
  DType dtype = DType::f32;
  Layout layout = Layout::plain;
  const RowFormats* formats = nullptr;  // with DType::blocks

  static Tensor dense(void* data, int64_t rows, int64_t cols, DType dtype = DType::f32) {
    return {data, rows, cols, cols, dtype};
  }

  explicit operator bool() const { return data != nullptr; }
  int64_t size() const { return rows * cols; }

  // Throws if the elements are not T.
  template <class T = float>
  T* row(int64_t index) const {
    if (!is_stored_as<T>(dtype) && data) [[unlikely]]
      fail_element_type(dtype);
    return static_cast<T*>(data) + index * stride;
  }

  void* address(int64_t row, int64_t col) const {
    return static_cast<std::byte*>(data) + (row * stride + col) * size_of(dtype);
  }

  Tensor row_range(int64_t first, int64_t count) const {
    return {address(first, 0), count, cols, stride, dtype};
  }
  Tensor col_range(int64_t first, int64_t count) const {
    return {address(0, first), rows, count, stride, dtype};
  }
};

}  // namespace lathe
