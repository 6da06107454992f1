#pragma once

#include <functional>
#include <string>
#include <vector>

#include "models/model.h"
#include "models/quantization_config.h"

// The safetensors of GPTQ, AWQ, FP8 and compressed-tensors, as blocks that hold the same values exactly.
namespace lathe {

// Replaces each layer's codes, scales and zero points by one view named like its weight.
void join_quantized_tensors(const Model& model, NamedTensors& tensors);

// Those of one layer. `codes` is the name of its main tensor.
class QuantizedLayer {
 public:
  QuantizedLayer(NamedTensors& tensors, const std::string& codes)
      : tensors_(tensors), codes_(codes), path_(tensors.at(codes).path) {}

  bool has(const std::string& name) const { return tensors_.contains(name); }
  void drop(const std::string& name) { tensors_.erase(name); }
  // Removes a tensor, which must be of `type`, or of a floating-point one if that is null.
  StoredTensor take(const std::string& name, const char* type);
  // Which of the config's groups gives `scales` its number of rows and columns, for a matrix [out, in].
  QuantizationConfig::Group group_of(const QuantizationConfig& config, int64_t out, int64_t in,
                                     QuantizationConfig::Group scales) const;
  [[noreturn]] void refuse(const std::string& cause) const;

  // A view in `format`, whose matrix rows come from `make_lines`.
  StoredTensor view(const BlockFormat& format, std::vector<int64_t> shape,
                    std::function<void(int64_t first, int64_t count, char* to)> make_lines) const;

 private:
  NamedTensors& tensors_;
  std::string codes_;
  Path path_;
  std::vector<StoredTensor> taken_;
};

// `module` ends with a dot.
StoredTensor join_int4(NamedTensors& tensors, const std::string& module, const QuantizationConfig& config);
StoredTensor join_fp8(NamedTensors& tensors, const std::string& name, const QuantizationConfig& config);

// One element of a floating-point tensor that is contiguous in its file.
inline float value_at(const StoredTensor& tensor, int64_t index) {
  float value = 0;
  convert(&value, DType::f32, &tensor.bytes[index * size_of(*tensor.dtype)], *tensor.dtype, 1);
  return value;
}

}  // namespace lathe
