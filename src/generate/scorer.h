#pragma once

#include <span>
#include <vector>

#include "models/model.h"
#include "runtime/device_context.h"
#include "runtime/executor.h"

namespace lathe {

Program compile_for_scoring(const Model& model, const DeviceContext& device, int64_t length);

// Log-probabilities of given tokens.
class Scorer {
 public:
  // For sequences of up to `length` tokens. Throws InputError, before allocating, if that does not fit.
  Scorer(DeviceContext& device, const Model& model, ParameterStore& store, int64_t length);
  // With what compile_for_scoring() gave, for a caller that has checked that it fits.
  Scorer(DeviceContext& device, ParameterStore& store, Program program)
      : executor_(std::move(program), store, device.trace.get()) {}

  // For each sequence, one value for each token after the first.
  std::vector<std::vector<float>> score(std::span<const std::vector<TokenId>> sequences);

 private:
  Executor executor_;
};

}  // namespace lathe
