#pragma once

#include <string>
#include <vector>

#include "core/json.h"
#include "generate/generator.h"
#include "server/catalog.h"

namespace lathe::server {

// /v1/completions, /v1/chat/completions and /v1/responses.
enum class Api : uint8_t { text, chat, responses };

// A checked call that samples.
struct Completion {
  Api api = Api::text;
  std::string model;
  std::vector<Request> requests;    // one for each prompt, alike in all else
  std::vector<std::string> echoes;  // the prompts as text, if they were asked for
  bool stream = false, stream_usage = false, log_probs = false, token_ids = false;
  Json settings;  // those that an answer of /v1/responses repeats
};

// `seed` serves if the call has none. Throws ApiError or InputError.
Completion read_completion(const std::string& body, Api api, const Catalog& catalog, uint64_t seed);

}  // namespace lathe::server
