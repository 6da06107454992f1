#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "core/os/files.h"
#include "quant/block_format.h"
#include "quant/quantization.h"

// Writes GGUF, version 3: llama.cpp's file of settings and tensors.
namespace lathe {

struct GgufTensor {
  std::string name;
  const BlockFormat* format;
  std::vector<int64_t> shape;  // the outermost axis first
  // Gives the rows of blocks. They must last until the next tensor's are asked for.
  std::function<const void*()> values;
};

class GgufFile {
 public:
  void add_text(const std::string& key, const std::string& value);
  void add_flag(const std::string& key, bool value);
  void add_count(const std::string& key, int64_t value);
  void add_real(const std::string& key, double value);
  void add_list(const std::string& key, const std::vector<std::string>& values);
  void add_list(const std::string& key, const std::vector<int32_t>& values);
  void add_list(const std::string& key, const std::vector<float>& values);
  void add_list(const std::string& key, const std::vector<bool>& values);
  // A value as another file holds it.
  void add(const std::string& key, uint32_t type, const std::string& bytes);
  bool has(const std::string& key) const { return keys_.contains(key); }
  // The file type for a model whose matrices are mostly in `dtype`, or in that mix.
  void add_file_type(DType dtype);
  void add_file_type(Quantization quantization);

  void add_tensor(GgufTensor tensor) { tensors_.push_back(std::move(tensor)); }

  // Asks for one tensor at a time, in the order of adding, and publishes the file atomically.
  void write(const Path& path) const;

 private:
  std::string settings_;
  std::set<std::string> keys_;
  std::vector<GgufTensor> tensors_;
};

}  // namespace lathe
