#include "backends/reference/matrix.h"

#include "quant/blocks.h"
#include "quant/row_formats.h"

namespace lathe::reference {

Matrix::Matrix(const Tensor& tensor, int64_t first, int64_t count) : Matrix(count, tensor.cols) {
  std::vector<float> row(cols);
  for (int64_t i = 0; i < rows; ++i) {
    if (tensor.formats) {
      const Segment& segment = tensor.formats->segment_of(first + i);
      unpack_row(*segment.format, plain_row(tensor, first + i), cols, column_order(tensor, segment),
                 row.data());
    } else if (is_quantized(tensor.dtype)) {
      decode_row(BlockMatrix(tensor), first + i, row.data());
    } else {
      convert(row.data(), DType::f32, tensor.address(first + i, 0), tensor.dtype, cols);
    }
    for (int64_t j = 0; j < cols; ++j) (*this)(i, j) = row[j];
  }
}

void Matrix::store(const Tensor& tensor) const {
  if (!tensor) return;
  std::vector<float> row(cols);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < cols; ++j) row[j] = static_cast<float>((*this)(i, j));
    if (is_quantized(tensor.dtype)) {
      encode_row(BlockMatrix(tensor), i, row.data());
    } else {
      convert(tensor.address(i, 0), tensor.dtype, row.data(), DType::f32, cols);
    }
  }
}

void Matrix::add_to(const Tensor& tensor) const {
  Matrix sum(tensor);
  sum.each([&](int64_t i, int64_t j) { sum(i, j) += (*this)(i, j); });
  sum.store(tensor);
}

Matrix Matrix::rounded(DType type) const {
  Matrix result = *this;
  for (double& value : result.values_) value = round_to(type, static_cast<float>(value));
  return result;
}

Matrix Matrix::transposed() const {
  Matrix result(cols, rows);
  each([&](int64_t i, int64_t j) { result(j, i) = (*this)(i, j); });
  return result;
}

Matrix Matrix::operator*(const Matrix& other) const {
  Matrix result(rows, other.cols);
  each([&](int64_t i, int64_t k) {
    for (int64_t j = 0; j < other.cols; ++j) result(i, j) += (*this)(i, k) * other(k, j);
  });
  return result;
}

}  // namespace lathe::reference
