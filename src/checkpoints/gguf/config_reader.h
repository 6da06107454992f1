#pragma once

#include "checkpoints/gguf/settings.h"
#include "core/json.h"

namespace lathe {

// A family turns a GGUF file's settings into the config.json of transformers here. It starts with the sizes,
// under LLaMA's names.
struct GgufConfigReader {
  GgufConfigReader(const GgufContents& contents, const std::string& architecture);

  GgufSettings settings;
  Json config = Json::object();
  int64_t layers = 0, width = 0, head_width = 0, context_length = 0;
  std::vector<int64_t> key_value_heads, mlp_widths;  // by layer

  // Whether the first block has any of these tensors.
  bool has_any(std::initializer_list<const char*> names) const;
  void rename(const char* from, const char* to);
  // "layer_types", with `kind` for the marked layers and full attention for the others.
  void set_layer_types(const std::vector<bool>& marked, const char* kind);
  // The window and the layers that have it. By default every `period`-th layer is full.
  void read_windows(int64_t period);

  // RoPE's settings, as a section like "rope_parameters". `is_partial` is for the families whose default is
  // to rotate a part of each head.
  Json rope(bool is_partial = false);
  // "rope_parameters" with a section for each kind of layer. The sliding ones are never scaled.
  void set_rope_by_kind(Json full, double default_sliding_base);
  // A "partial_rotary_factor" that gives exactly so many of a head's columns.
  double share_of_head(int64_t columns) const;
};

}  // namespace lathe
