#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/device_context.h"
#include "train/method.h"

// Short runs of a tiny LLaMA, through the code that the commands use, on a device and on the reference
// backend.
namespace lathe {

struct Trial {
  enum class Task : uint8_t { train, sample };

  Task task = Task::train;
  DType compute_dtype = DType::f32;
  Method method = Method::full;  // when sampling, lora stands for an unmerged adapter
  std::optional<Quantization> quantize;

  // Such as "train with lora in bf16".
  std::string name() const;
  // The largest relative error that rounding explains.
  double tolerance() const;
};

// Training and sampling in one compute dtype. With `quantized`, on int8 and int4 weights too.
std::vector<Trial> trials_in(DType compute_dtype, bool quantized);

// The largest relative error, in the 2-norm, among the trial's results: losses and each parameter's gradient,
// or the log-probabilities of sampled tokens. NaN if a result is not a number.
double relative_error(const Trial& trial, DeviceContext& device);

}  // namespace lathe
