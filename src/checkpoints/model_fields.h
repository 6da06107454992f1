#pragma once

#include <optional>
#include <string>

#include "checkpoints/load.h"
#include "core/options/fields.h"

namespace lathe {

void add_model_fields(Fields& fields, ModelChoice& choice);

// Entries that other tables have too.
Field& add_quantize_field(Fields& fields, std::optional<Quantization>& quantize, const std::string& help);
Field& add_prompt_style_field(Fields& fields, std::string& style);

}  // namespace lathe
