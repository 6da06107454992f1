#pragma once

#include "adapters/adapter_files.h"
#include "models/weights.h"

// A run's OUT/checkpoints/step-N as a model or an adapter.
namespace lathe {

bool is_training_checkpoint(const Path& folder);

// Where the configs and the tokenizer of the model in `folder` are. That is `folder` unless it is a
// checkpoint.
Path folder_of_configs(const Path& folder);

// The master weights, by the names of the parameters' pieces.
NamedTensors read_checkpoint_weights(const Path& checkpoint, std::span<const Parameter> parameters);

// Older checkpoints of an adapter hold only shards. `read` gives the adapter in the run's folder, which
// describes them.
AdapterFiles read_sharded_adapter(const Path& checkpoint, AdapterFiles (*read)(const std::string& folder));

}  // namespace lathe
