#pragma once

#include <vector>

#include "core/tensor.h"
#include "ops/nn/dropout.h"

namespace lathe::reference {

// A matrix of doubles. Kernels load their operands into these and store results back, so operands may
// overlap.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t cols) : rows(rows), cols(cols), values_(rows * cols) {}
  // An absent tensor gives an empty matrix.
  explicit Matrix(const Tensor& tensor) : Matrix(tensor, 0, tensor.rows) {}
  // Some of the tensor's rows.
  Matrix(const Tensor& tensor, int64_t first, int64_t count);

  double& operator()(int64_t row, int64_t col) { return values_[row * cols + col]; }
  double operator()(int64_t row, int64_t col) const { return values_[row * cols + col]; }

  // Both do nothing if the tensor is absent.
  void store(const Tensor& tensor) const;
  void add_to(const Tensor& tensor) const;

  Matrix rounded(DType type) const;
  Matrix transposed() const;
  Matrix operator*(const Matrix& other) const;

  // Calls f(row, col) for every element.
  template <class Function>
  void each(Function f) const {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < cols; ++j) f(i, j);
    }
  }

  const int64_t rows, cols;

 private:
  std::vector<double> values_;
};

inline int64_t index_at(const Tensor& indices, int64_t row) { return *indices.row<int32_t>(row); }

inline double dropout_at(const Dropout& dropout, const Tensor& row_keys, int64_t row, int64_t part,
                         int64_t col) {
  return dropout ? dropout_factor(dropout.mask(*row_keys.row<uint32_t>(row), part), col) : 1;
}

}  // namespace lathe::reference
