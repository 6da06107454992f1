#pragma once

#include <functional>
#include <string>
#include <vector>

#include "adapters/adapter.h"
#include "checkpoints/load.h"
#include "generate/draft/options.h"
#include "runtime/device_context.h"

namespace lathe::server {

struct ServerOptions {
  ModelChoice model;                  // without an adapter
  std::vector<std::string> adapters;  // each is DIR or NAME=DIR
  std::string host = "127.0.0.1";
  int64_t port = 8000;  // 0 takes a free one
  std::string api_key;
  int64_t batch = 64;        // samples at a time
  int64_t context = 0;       // default: the model's
  int64_t cache_tokens = 0;  // default: by the device's memory
  int64_t queue = 256;       // requests, running or waiting
  uint64_t seed = 0;
  std::string served_model_name;  // default: the one that the model was given by
  std::vector<std::string> cors;  // origins
  bool logs_requests = true;
  DraftOptions draft;
};

// Loads the model, tells `on_ready` its URL, and answers until `should_stop`. Every rank of a tensor group
// calls it, and the first one listens.
void serve(DeviceContext& device, const ServerOptions& options,
           const std::function<void(const std::string&)>& on_ready, const std::function<bool()>& should_stop);

}  // namespace lathe::server
