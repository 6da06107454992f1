#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "adapters/adapter.h"
#include "checkpoints/load.h"
#include "core/error.h"
#include "generate/sampling.h"
#include "lathe/training.h"
#include "train/jobs/finetune.h"

// Checks the public options, and turns them into the engine's.
namespace lathe::api {

// Bounds sizes that multiply into memory requests.
constexpr double kLargestSize = 1 << 24;

template <class T>
T in_range(std::string_view name, T value, double least, double most) {
  if (static_cast<double>(value) >= least && static_cast<double>(value) <= most) return value;
  fail_input("{} is {}. Give a number from {} to {}.", name, value, least, most);
}

template <class T>
std::optional<T> in_range(std::string_view name, std::optional<T> value, double least, double most) {
  if (value) in_range(name, *value, least, most);
  return value;
}

DeviceOptions device_options(const Hardware& hardware);
ModelChoice model_choice(const std::string& name, const Loading& loading);
lathe::Sampling sampling_options(const Sampling& sampling);
FinetuneOptions finetune_options(const std::string& model, const Training& training, const Finetuning& run);

// `given`, checked against the model's positions, or the default if it is 0.
int64_t length_for(const lathe::Model& model, int64_t given, const std::string& name);

}  // namespace lathe::api
