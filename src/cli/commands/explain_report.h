#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "cli/commands/explain_layout.h"
#include "train/method.h"

// What `lathe explain` prints of a plan.
namespace lathe::cli {

struct ExplainOptions {
  std::string model, shape;
  Purpose purpose = Purpose::train;
  Method method = Method::full;
  LoraOptions lora;
  std::optional<Quantization> quantize;
  TrainOptions train;
  int64_t length = 0;
  ClusterOptions cluster;
  bool json = false, all = false;
};

struct Compiled {
  Program program;
  MemoryPlan memory;
  CacheCapacity cache;
  std::vector<LayoutEstimate> layouts = {};  // of training on many ranks; the first is the program's
};

inline int64_t length_for(const ExplainOptions& o, const Model& model) {
  return o.length > 0 ? o.length : std::min<int64_t>(model.architecture.context_length, 512);
}

void print_text(const ExplainOptions& o, const DeviceContext& device, const Model& model,
                const Compiled& compiled, double milliseconds);
void print_json(const ExplainOptions& o, const DeviceContext& device, const Model& model,
                const Compiled& compiled, double milliseconds);

}  // namespace lathe::cli
