#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "models/weights.h"

// From parameters to the tensors that a checkpoint holds.
namespace lathe {

struct Model;

// Gives all of a parameter in f32.
using ParameterReader = std::function<std::vector<float>(int32_t parameter)>;

// Reads the model's own tensors. `model` and `threads` must outlive the result.
ParameterReader read_weights(const Model& model, ThreadPool& threads);

// Reads a store that has whole parameters, and must outlive the result.
ParameterReader read_weights(const ParameterStore& store);

// Holds the parameter that was read last, while its pieces are written.
class LastParameter {
 public:
  explicit LastParameter(ParameterReader read) : read_(std::move(read)) {}

  std::vector<float>& values(int32_t parameter);

 private:
  ParameterReader read_;
  int32_t parameter_ = -1;
  std::vector<float> values_;
};

// The tensors of all parameters, or of the trained ones, in `dtype` or else in their stored types. Writing
// them calls read() once for each parameter.
std::vector<TensorToWrite> tensors_to_write(std::span<const Parameter> parameters, bool trained_only,
                                            std::optional<DType> dtype, ParameterReader read);

}  // namespace lathe
