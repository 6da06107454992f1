#pragma once

#include <optional>
#include <string>

#include "models/architecture.h"
#include "models/config.h"

// Multimodal checkpoints, out of which Lathe takes the text model.
namespace lathe {

bool is_wrapper(const Config& config);

// The settings of the text model: a wrapper's "text_config", or else `config` itself.
Config text_config(const Config& config);

// Renames a text model's modules to those that it has in transformers inside this wrapper. PEFT goes by them.
void wrap(Architecture& architecture, const Config& wrapper);

// The graph's name for a tensor or a module, however a checkpoint or an adapter spells the text model's
// prefix. Nothing for the parts that plain text never passes through, such as a vision tower.
std::optional<std::string> name_in_graph(const Architecture& architecture, const std::string& name);

}  // namespace lathe
