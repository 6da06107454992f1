#pragma once

#include <cstdint>

// Lathe's own config, for a custom architecture that transformers has no model for. Its tensors have LLaMA's
// names.
namespace lathe {

constexpr const char* kCustomType = "lathe_transformer";
constexpr int64_t kCustomVersion = 1;

}  // namespace lathe
