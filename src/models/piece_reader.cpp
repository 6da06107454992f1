#include "models/piece_reader.h"

#include <algorithm>

namespace lathe {
namespace {

constexpr int64_t kLinesPerTask = 128;

// Some lines of a tensor that is taken as a matrix of any width. A recipe computes them only once.
class StoredLines {
 public:
  StoredLines(const StoredTensor& tensor, int64_t width, int64_t first, int64_t count)
      : rows_(tensor), width_(width) {
    const int64_t per_row = tensor.size() / tensor.row_count(), first_row = first * width / per_row;
    const int64_t rows = ceil_div((first + count) * width, per_row) - first_row;
    rows_.bytes = tensor.rows(first_row, rows, buffer_);
    rows_.recipe = nullptr;
    if (!rows_.shape.empty()) rows_.shape.front() = rows;
    if (tensor.recipe) rows_.file = nullptr;
    origin_ = first * width - first_row * per_row;
  }

  // Copies from column `col` on.
  void read(int64_t col, const Tensor& to) const {
    if (to.cols == width_ && to.stride == width_) return rows_.read(origin_, to.size(), to.data, to.dtype);
    for (int64_t line = 0; line < to.rows; ++line)
      rows_.read(origin_ + line * width_ + col, to.cols, to.address(line, 0), to.dtype);
  }

  // The same, but each line becomes a column of `to`.
  void read_transposed(int64_t col, const Tensor& to) const {
    constexpr int64_t kSide = 32;  // a square at a time, so that both sides move whole cache lines
    const DType type = rows_.dtype.value();
    float square[kSide][kSide], transposed[kSide];
    for (int64_t row = 0; row < to.rows; row += kSide) {
      for (int64_t line = 0; line < to.cols; line += kSide) {
        const int64_t rows = std::min(kSide, to.rows - row), lines = std::min(kSide, to.cols - line);
        for (int64_t j = 0; j < lines; ++j) {
          const int64_t first = origin_ + (line + j) * width_ + col + row;
          convert(square[j], DType::f32, &rows_.bytes[first * size_of(type)], type, rows);
        }
        for (int64_t i = 0; i < rows; ++i) {
          for (int64_t j = 0; j < lines; ++j) transposed[j] = square[j][i];
          convert(to.address(row + i, line), to.dtype, transposed, DType::f32, lines);
        }
      }
    }
  }

  // A part of each line touches most pages of the file, which would otherwise stay resident till the end.
  void release_unless_all(int64_t columns_read) const {
    if (columns_read < width_) rows_.release();
  }

 private:
  std::string buffer_;
  StoredTensor rows_;
  int64_t width_, origin_ = 0;
};

}  // namespace

void read_piece(const Parameter& parameter, const Piece& piece, const StoredTensor& tensor, int64_t row,
                int64_t col, const Tensor& to, ThreadPool& threads) {
  const bool is_stack = parameter.role == Parameter::Role::experts;
  const int64_t height = is_stack ? piece.rows / piece.experts : piece.rows;  // of one matrix
  if (piece.rows == 1) {
    // A computed vector, such as DoRA's gains, may take a row of a matrix for each element.
    threads.for_ranges(to.cols, tensor.recipe ? kLinesPerTask : to.cols,
                       [&](int64_t begin, int64_t end, int) {
                         tensor.read(col + begin, end - begin, to.address(0, begin), to.dtype);
                       });
  } else if (!piece.transposed || tensor.format) {  // blocks always run along a row of the parameter
    threads.for_ranges(to.rows, is_stack ? height : kLinesPerTask, [&](int64_t begin, int64_t end, int) {
      const StoredLines lines(tensor, piece.cols, row + begin, end - begin);
      lines.read(col, to.row_range(begin, end - begin));
      lines.release_unless_all(to.cols);
    });
  } else if (is_stack) {
    threads.for_each(to.rows / height, [&](int64_t expert, int) {
      const StoredLines lines(tensor, height, (row / height + expert) * piece.cols + col, to.cols);
      lines.read_transposed(0, to.row_range(expert * height, height));
    });
  } else {
    threads.for_ranges(to.cols, kLinesPerTask, [&](int64_t begin, int64_t end, int) {
      const StoredLines lines(tensor, height, col + begin, end - begin);
      lines.read_transposed(row, to.col_range(begin, end - begin));
      lines.release_unless_all(to.rows);
    });
  }
  tensor.release();
}

}  // namespace lathe
