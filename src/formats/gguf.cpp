#include "formats/gguf.h"

#include <numeric>

#include "core/error.h"
#include "core/little_endian.h"
#include "core/tensor.h"

namespace lathe {
namespace {

constexpr uint32_t kVersion = 3;
constexpr int64_t kAlignment = 32;
constexpr uint32_t kUint32 = 4, kInt32 = 5, kFloat32 = 6, kBool = 7, kString = 8, kArray = 9;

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
  return rows_of(tensor) * tensor.format->row_bytes(tensor.shape.back());
}

std::string padding_after(int64_t bytes) {
  std::string zeros(round_up(bytes, kAlignment) - bytes, '\0');
  return zeros;
}

}  // namespace

void GgufFile::add(const std::string& key, uint32_t type, const std::string& bytes) {
  settings_ += with_length(key) + bytes_of(type) + bytes;
  if (!keys_.insert(key).second) fail("the GGUF key {} was added twice", key);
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
  add_count("general.file_type", dtype == DType::f32 ? 0 : dtype == DType::f16 ? 1 : 32);
}

void GgufFile::add_file_type(Quantization quantization) {
  constexpr int64_t kNumbers[] = {7, 2, 7, 2, 25, 15, 17, 18};  // in the order of Quantization
  add_count("general.file_type", kNumbers[static_cast<size_t>(quantization)]);
}

void GgufFile::write(const Path& path) const {
  std::string header = "GGUF" + bytes_of(kVersion) + bytes_of<uint64_t>(tensors_.size()) +
                       bytes_of<uint64_t>(keys_.size()) + settings_;
  int64_t offset = 0;
  for (const GgufTensor& tensor : tensors_) {
    header += with_length(tensor.name) + bytes_of(static_cast<uint32_t>(tensor.shape.size()));
    for (size_t axis = tensor.shape.size(); axis-- > 0;) header += bytes_of(tensor.shape[axis]);
    header += bytes_of(tensor.format->gguf_type) + bytes_of(offset);
    offset += round_up(bytes_in(tensor), kAlignment);
  }

  AtomicFile file(path);
  file.write(header + padding_after(std::ssize(header)));
  for (const GgufTensor& tensor : tensors_) {
    file.write({static_cast<const char*>(tensor.values()), static_cast<size_t>(bytes_in(tensor))});
    file.write(padding_after(bytes_in(tensor)));
  }
  file.commit();
}

}  // namespace lathe
