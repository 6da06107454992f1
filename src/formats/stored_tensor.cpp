#include "formats/stored_tensor.h"

#include <algorithm>

#include "core/tensor.h"
#include "quant/block_format.h"

namespace lathe {
namespace {

// Converts `count` elements, from the `first` in `blocks`, which start a row of `tensor`.
void read_blocks(const StoredTensor& tensor, const char* blocks, int64_t first, int64_t count, char* to,
                 DType to_type) {
  const int64_t cols = tensor.shape.back();
  std::vector<float> values(cols);
  for (int64_t at = first, end = first + count; at < end;) {
    const int64_t part = std::min(end - at, cols - at % cols);
    unpack_row(*tensor.format, blocks + at / cols * tensor.format->row_bytes(cols), cols,
               tensor.column_order ? tensor.column_order->data() : nullptr, values.data());
    convert(to + (at - first) * size_of(to_type), to_type, &values[at % cols], DType::f32, part);
    at += part;
  }
}

}  // namespace

int64_t StoredTensor::size() const {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

int64_t StoredTensor::row_bytes() const {
  return recipe ? recipe->row_bytes : std::ssize(bytes) / std::max<int64_t>(row_count(), 1);
}

std::string_view StoredTensor::rows(int64_t first, int64_t count, std::string& buffer) const {
  if (!recipe) return bytes.substr(first * row_bytes(), count * row_bytes());
  buffer.resize(count * row_bytes());
  if (!buffer.empty()) recipe->make_rows(first, count, buffer.data());
  return buffer;
}

void StoredTensor::read(int64_t first, int64_t count, void* to, DType to_type) const {
  if (count == 0) return;
  const int64_t width = size() / row_count(), row = first / width;
  std::string buffer;
  const std::string_view stored = rows(row, ceil_div(first + count, width) - row, buffer);
  if (dtype == DType::blocks)
    return read_blocks(*this, stored.data(), first % width, count, static_cast<char*>(to), to_type);
  convert(to, to_type, stored.data() + first % width * size_of(dtype.value()), *dtype, count);
}

void StoredTensor::release() const {
  if (recipe) return recipe->release();
  if (file && !bytes.empty()) file->release(bytes);
}

bool hold_the_same(const StoredTensor& a, const StoredTensor& b) {
  constexpr int64_t kRows = 256;
  bool same = a.shape == b.shape && a.dtype_name == b.dtype_name;
  std::string buffer_a, buffer_b;
  for (int64_t row = 0; same && a.row_bytes() > 0 && row < a.row_count(); row += kRows) {
    const int64_t count = std::min(kRows, a.row_count() - row);
    same = a.rows(row, count, buffer_a) == b.rows(row, count, buffer_b);
  }
  a.release();
  b.release();
  return same;
}

}  // namespace lathe
