#pragma once

#include "models/model.h"

// Changes to the shape of a model's embedding and head. Its graph, description and config stay in step; its
// tensors are left to the caller.
namespace lathe {

constexpr const char* kHeadWeight = "lm_head.weight";

void resize_vocabulary(Model& model, int64_t rows);

// Gives a tied head a parameter of its own, named kHeadWeight.
void untie_head(Model& model);

// Changes one key of the model's config.json.
void set_config(Model& model, const std::string& key, const Json& value);

}  // namespace lathe
