#pragma once

#include "models/presets.h"

// A language model of torch.nn's Embedding, LSTM and Linear. transformers has none, so the config is Lathe's
// own.
namespace lathe {

constexpr const char* kLstmType = "lathe_lstm";

Json lstm_config(const Shape& shape);

}  // namespace lathe
