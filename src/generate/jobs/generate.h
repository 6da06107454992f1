#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoints/load.h"
#include "data/readers/read_options.h"
#include "generate/draft/options.h"
#include "generate/sampling/sampling.h"
#include "runtime/device_context.h"

namespace lathe {

struct GenerateOptions {
  ModelChoice model;
  std::optional<std::string> prompt;
  std::vector<Path> inputs;
  ReadOptions reading;
  int64_t samples = 1, batch = 64;
  bool raw = false, json = false;
  Sampling sampling;
  DraftOptions draft;
};

// What `lathe generate` does. Every rank calls it, and rank 0 calls `print` with the output as it arrives, in
// the order of the prompts.
void generate_samples(DeviceContext& device, const GenerateOptions& options,
                      const std::function<void(std::string_view)>& print, bool show_progress);

}  // namespace lathe
