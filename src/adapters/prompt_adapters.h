#pragma once

#include "adapters/adapter_files.h"
#include "models/model.h"

namespace lathe {

constexpr const char *kLlamaAdapterType = "LATHE_ADAPTER", *kLlamaAdapterV2Type = "LATHE_ADAPTER_V2";
constexpr int64_t kLlamaAdapterVersion = 1;

// Adds the parameters of the LLaMA-Adapter that the config describes, under the names of its tensors. Refuses
// any other type of adapter.
AdapterKind add_described_prompts(Graph& graph, AdapterFiles& adapter, bool trained);

}  // namespace lathe
