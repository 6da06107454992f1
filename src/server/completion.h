#pragma once

#include <string>
#include <vector>

#include "generate/generator.h"

namespace lathe::server {

struct ServedModel {
  std::string name;
  std::string source;            // a folder or a hub name, which requests may use too
  const Model* model = nullptr;  // an adapter may have its own tokenizer, template and stop tokens
};

// What requests choose from and are checked against.
struct Catalog {
  const Model& model;
  std::vector<ServedModel> served;  // by adapter: the model itself comes first
  int64_t context = 0;

  // Throws ApiError if there is none of that name.
  int32_t adapter_named(const std::string& name) const;
};

// A checked call to /v1/chat/completions or /v1/completions.
struct Completion {
  bool chat = false;
  std::string model;
  std::vector<Request> requests;    // one for each prompt, alike in all else
  std::vector<std::string> echoes;  // the prompts as text, if they were asked for
  bool stream = false, stream_usage = false, log_probs = false, token_ids = false;
};

// `seed` serves if the call has none. Throws ApiError or InputError.
Completion read_completion(const std::string& body, bool chat, const Catalog& catalog, uint64_t seed);

}  // namespace lathe::server
