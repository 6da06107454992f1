#pragma once

#include <optional>
#include <string>
#include <vector>

#include "adapters/adapter.h"
#include "quant/quantization.h"

// What fine-tuning trains.
namespace lathe {

enum class Method : uint8_t { lora, full, adapter, adapter_v2 };

// As flags and options spell them.
const std::vector<std::pair<std::string, Method>>& method_names();
const std::string& name_of(Method method);

double default_learning_rate(Method method);
// For the objectives other than cross-entropy, and in words for the help.
double post_training_rate(Method method);
constexpr const char* kPostTrainingRates = "1e-6 for full, else 1e-5";

// Refuses to quantize what is to be trained.
void check_method(Method method, std::optional<Quantization> quantize);
// Quantizes the model's frozen matrices, if asked, and marks or adds what is trained.
void apply_method(Model& model, Method method, const LoraOptions& lora, std::optional<Quantization> quantize);

}  // namespace lathe
