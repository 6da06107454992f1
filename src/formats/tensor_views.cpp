#include "formats/tensor_views.h"

#include <algorithm>
#include <cstring>

#include "core/tensor.h"

namespace lathe {
namespace {

void copy_rows(const StoredTensor& from, int64_t first, int64_t count, char* to) {
  if (from.recipe) return from.recipe->make_rows(first, count, to);
  from.bytes.copy(to, count * from.row_bytes(), first * from.row_bytes());
}

std::function<void()> release_of(const StoredTensor& tensor) {
  return [tensor] { tensor.release(); };
}

// Copies a few rows at a time, column by column, so that a column-major matrix is read in whole cache lines.
template <int64_t kElementBytes>
void gather(const StoredTensor& stored, const std::vector<int64_t>& strides, int64_t first, int64_t count,
            char* to) {
  constexpr int64_t kRows = 64;
  const std::vector<int64_t>& shape = stored.shape;
  const int64_t width = stored.size() / shape[0], row_stride = strides[0] * kElementBytes;
  for (int64_t done = 0; done < count; done += kRows) {
    const int64_t rows = std::min(kRows, count - done);
    for (int64_t column = 0; column < width; ++column) {
      const char* from = stored.bytes.data() + (first + done) * row_stride;
      int64_t rest = column;
      for (size_t axis = shape.size() - 1; axis > 0; rest /= shape[axis--])
        from += rest % shape[axis] * strides[axis] * kElementBytes;
      for (int64_t row = 0; row < rows; ++row)
        std::memcpy(to + ((done + row) * width + column) * kElementBytes, from + row * row_stride,
                    kElementBytes);
    }
  }
}

}  // namespace

StoredTensor made_by(StoredTensor like, TensorRecipe recipe) {
  like.bytes = {};
  like.file = nullptr;
  like.recipe = std::make_shared<const TensorRecipe>(std::move(recipe));
  return like;
}

StoredTensor strided(const StoredTensor& stored, const std::vector<int64_t>& strides, int64_t element_bytes) {
  bool is_dense = true;
  int64_t dense_stride = 1;
  for (size_t axis = strides.size(); axis-- > 0; dense_stride *= stored.shape[axis])
    is_dense = is_dense && (stored.shape[axis] == 1 || strides[axis] == dense_stride);
  if (is_dense || stored.size() == 0) return stored;
  const auto function = element_bytes == 1   ? gather<1>
                        : element_bytes == 2 ? gather<2>
                        : element_bytes == 4 ? gather<4>
                                             : gather<8>;
  return made_by(
      stored, {stored.size() / stored.row_count() * element_bytes,
               [=](int64_t first, int64_t count, char* to) { function(stored, strides, first, count, to); },
               release_of(stored)});
}

StoredTensor row_range(const StoredTensor& whole, int64_t first, int64_t count) {
  StoredTensor part = whole;
  part.shape.at(0) = count;
  if (!whole.recipe) {
    part.bytes = whole.bytes.substr(first * whole.row_bytes(), count * whole.row_bytes());
    return part;
  }
  return made_by(part, {whole.row_bytes(),
                        [=](int64_t row, int64_t rows, char* to) { copy_rows(whole, first + row, rows, to); },
                        release_of(whole)});
}

StoredTensor joined(const std::vector<StoredTensor>& parts, int axis) {
  StoredTensor whole = parts.front();
  if (parts.size() == 1) return whole;
  const int64_t height = whole.row_count(), part_bytes = whole.row_bytes();
  const int64_t row_bytes = axis == 0 ? part_bytes : part_bytes * std::ssize(parts);
  whole.shape.at(axis) *= std::ssize(parts);
  const auto stack = [=](int64_t first, int64_t count, char* to) {
    for (int64_t row = first; row < first + count;) {
      const int64_t rows = std::min(first + count - row, height - row % height);
      copy_rows(parts[row / height], row % height, rows, to + (row - first) * row_bytes);
      row += rows;
    }
  };
  const auto abut = [=](int64_t first, int64_t count, char* to) {
    std::string buffer;
    for (int64_t part = 0; part < std::ssize(parts); ++part) {
      const std::string_view from = parts[part].rows(first, count, buffer);
      for (int64_t row = 0; row < count; ++row)
        from.copy(to + row * row_bytes + part * part_bytes, part_bytes, row * part_bytes);
    }
  };
  const auto release = [parts] {
    for (const StoredTensor& part : parts) part.release();
  };
  return made_by(
      whole, axis == 0 ? TensorRecipe{row_bytes, stack, release} : TensorRecipe{row_bytes, abut, release});
}

StoredTensor even_rows_first(const StoredTensor& tensor, int64_t group) {
  const int64_t row_bytes = tensor.row_bytes(), half = group / 2;
  const auto make_rows = [=](int64_t first, int64_t count, char* to) {
    const int64_t begin = first / group * group;
    std::string buffer;
    const std::string_view groups = tensor.rows(begin, round_up(first + count, group) - begin, buffer);
    for (int64_t row = first; row < first + count; ++row) {
      const int64_t place = row % group, from = row - place + place % half * 2 + place / half;
      groups.copy(to + (row - first) * row_bytes, row_bytes, (from - begin) * row_bytes);
    }
  };
  return made_by(tensor, {row_bytes, make_rows, release_of(tensor)});
}

}  // namespace lathe
