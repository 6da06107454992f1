#include "formats/gguf.h"

#include <numeric>

#include "core/error.h"
#include "core/little_endian.h"
#include "quant/blocks.h"

namespace lathe {
namespace {

constexpr uint32_t kVersion = 3;
constexpr int64_t kAlignment = 32;
constexpr uint32_t kUint32 = 4, kInt32 = 5, kFloat32 = 6, kBool = 7, kString = 8, kArray = 9;

struct TypeNumbers {
  uint32_t of_tensor, of_file;
};

TypeNumbers numbers_of(DType dtype) {
  switch (dtype) {
    case DType::f32: return {0, 0};
    case DType::f16: return {1, 1};
    case DType::int4: return {2, 2};
    case DType::int8: return {8, 7};
    case DType::bf16: return {30, 32};
    default: fail("GGUF has no type for {}", name_of(dtype));
  }
}

std::string with_length(const std::string& text) { return bytes_of<uint64_t>(text.size()) + text; }

template <class T, class Encode>
std::string array_of(uint32_t type, const std::vector<T>& values, Encode encode) {
  std::string bytes = bytes_of(type) + bytes_of<uint64_t>(values.size());
  for (const T& value : values) bytes += encode(value);
  return bytes;
}

int64_t rows_of(const GgufTensor& tensor) {
  return std::reduce(tensor.shape.begin(), tensor.shape.end() - 1, int64_t{1}, std::multiplies());
}
int64_t bytes_in(const GgufTensor& tensor) {
  return plain_bytes(rows_of(tensor), tensor.shape.back(), tensor.dtype);
}

std::string padding_after(int64_t bytes) {
  std::string zeros(round_up(bytes, kAlignment) - bytes, '\0');
  return zeros;
}

// In the file, each block's scale stands before its codes.
void write_blocks(AtomicFile& file, const Tensor& plain) {
  constexpr size_t kBufferBytes = 1 << 20;
  const BlockMatrix matrix(plain);
  std::string buffer;
  for (int64_t row = 0; row < plain.rows; ++row) {
    for (int64_t block = 0; block < matrix.row_blocks; ++block) {
      buffer.append(reinterpret_cast<const char*>(&matrix.scale(row, block)), 2);
      buffer.append(reinterpret_cast<const char*>(matrix.codes(row, block)), code_bytes(matrix.type));
    }
    if (buffer.size() < kBufferBytes && row + 1 < plain.rows) continue;
    file.write(buffer);
    buffer.clear();
  }
}

}  // namespace

void GgufFile::add(const std::string& key, uint32_t type, const std::string& bytes) {
  settings_ += with_length(key) + bytes_of(type) + bytes;
  ++setting_count_;
}

void GgufFile::add_text(const std::string& key, const std::string& value) {
  add(key, kString, with_length(value));
}

void GgufFile::add_flag(const std::string& key, bool value) { add(key, kBool, bytes_of(value)); }

void GgufFile::add_count(const std::string& key, int64_t value) {
  if (!std::in_range<uint32_t>(value)) fail_input("GGUF cannot hold {} as {}.", value, key);
  add(key, kUint32, bytes_of(static_cast<uint32_t>(value)));
}

void GgufFile::add_real(const std::string& key, double value) {
  add(key, kFloat32, bytes_of(static_cast<float>(value)));
}

void GgufFile::add_list(const std::string& key, const std::vector<std::string>& values) {
  add(key, kArray, array_of(kString, values, with_length));
}

void GgufFile::add_list(const std::string& key, const std::vector<int32_t>& values) {
  add(key, kArray, array_of(kInt32, values, bytes_of<int32_t>));
}

void GgufFile::add_list(const std::string& key, const std::vector<float>& values) {
  add(key, kArray, array_of(kFloat32, values, bytes_of<float>));
}

void GgufFile::add_list(const std::string& key, const std::vector<bool>& values) {
  add(key, kArray, array_of(kBool, values, bytes_of<bool>));
}

void GgufFile::add_file_type(DType dtype) {
  add_count("general.file_type", numbers_of(dtype).of_file);
  add_count("general.quantization_version", 2);
}

void GgufFile::write(const Path& path) const {
  std::string header = "GGUF" + bytes_of(kVersion) + bytes_of<uint64_t>(tensors_.size()) +
                       bytes_of(setting_count_) + settings_;
  int64_t offset = 0;
  for (const GgufTensor& tensor : tensors_) {
    header += with_length(tensor.name) + bytes_of(static_cast<uint32_t>(tensor.shape.size()));
    for (size_t axis = tensor.shape.size(); axis-- > 0;) header += bytes_of(tensor.shape[axis]);
    header += bytes_of(numbers_of(tensor.dtype).of_tensor) + bytes_of(offset);
    offset += round_up(bytes_in(tensor), kAlignment);
  }

  AtomicFile file(path);
  file.write(header + padding_after(std::ssize(header)));
  for (const GgufTensor& tensor : tensors_) {
    const void* values = tensor.values();
    if (is_quantized(tensor.dtype)) {
      write_blocks(
          file, Tensor::dense(const_cast<void*>(values), rows_of(tensor), tensor.shape.back(), tensor.dtype));
    } else {
      file.write({static_cast<const char*>(values), static_cast<size_t>(bytes_in(tensor))});
    }
    file.write(padding_after(bytes_in(tensor)));
  }
  file.commit();
}

}  // namespace lathe
