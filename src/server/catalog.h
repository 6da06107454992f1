#pragma once

#include <string>
#include <vector>

#include "models/model.h"

namespace lathe::server {

struct ServedModel {
  std::string name;
  std::string source;            // a folder or a hub name, which requests may use too
  const Model* model = nullptr;  // an adapter may have its own tokenizer, template and stop tokens
};

// What requests choose from and are checked against.
struct Catalog {
  std::vector<ServedModel> served;  // by adapter: the model itself comes first
  int64_t context = 0;

  // Throws ApiError if there is none of that name.
  int32_t adapter_named(const std::string& name) const;
};

}  // namespace lathe::server
