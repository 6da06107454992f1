#pragma once

#include "adapters/adapter_files.h"
#include "models/model.h"

namespace lathe {

constexpr const char *kLlamaAdapterType = "LATHE_ADAPTER", *kLlamaAdapterV2Type = "LATHE_ADAPTER_V2";
constexpr int64_t kLlamaAdapterVersion = 1;

// Adds the frozen parameters that the adapter's config describes, under the names of its tensors. Refuses, by
// name, any setting that would change the result and is not supported.
AdapterKind add_described_parameters(Graph& graph, AdapterFiles& adapter);

// PEFT's rule for a list of targets.
bool is_named_by(const std::string& module, const std::vector<std::string>& targets);

}  // namespace lathe
