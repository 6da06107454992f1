#pragma once

#include <memory>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace lathe {

struct DecoderSpec;
struct Family;

// A model's shape, without its weights.
struct Architecture {
  Graph graph;
  int32_t embedding = 0, head = 0;  // parameters; the same one if they are tied
  int64_t context_length = 0;
  bool context_is_hard_limit = false;  // positions are looked up in a table
  // With LongRoPE, decoding is exact only if it is planned for at most this many tokens, or all prompts are
  // longer.
  int64_t short_length = INT32_MAX;

  // How checkpoints depart from the graph's names.
  std::string optional_prefix;               // may be left off
  std::vector<std::string> ignored_endings;  // buffers that old files carry
  std::string old_head_name;                 // of its tensor, if that is not always lm_head.weight
  bool is_wrapped = false;                   // it is the text model of a multimodal one

  // A graph that was read from a program file has neither.
  const Family* family = nullptr;
  std::shared_ptr<const DecoderSpec> description;  // of a transformer; see models/description.h

  int64_t vocabulary() const { return graph.parameters[head].rows; }
  // The longest sequence that can run at all.
  int64_t position_limit() const { return context_is_hard_limit ? context_length : INT32_MAX; }
};

}  // namespace lathe
