#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "models/description.h"

namespace lathe {

struct Family;

// A model's shape, without its weights.
struct Architecture {
  Graph graph;
  int32_t embedding = 0, head = 0;  // parameters; the same one if they are tied
  int64_t context_length = 0;
  bool context_is_hard_limit = false;  // positions are looked up in a table

  // How checkpoints depart from the graph's names.
  std::string optional_prefix;               // may be left off
  std::vector<std::string> ignored_endings;  // buffers that old files carry

  // A graph that was read from a program file has neither.
  const Family* family = nullptr;
  std::optional<DecoderSpec> description;  // of a transformer

  int64_t vocabulary() const { return graph.parameters[head].rows; }
  // The longest sequence that can run at all.
  int64_t position_limit() const { return context_is_hard_limit ? context_length : INT32_MAX; }
};

}  // namespace lathe
