#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoints/gguf/tensor_rule.h"
#include "formats/gguf.h"
#include "models/config.h"
#include "models/description.h"

namespace lathe {

struct Model;

// A family states here how llama.cpp must be told about a model. It starts with LLaMA's tensor names.
struct GgufNetwork {
  GgufNetwork(GgufFile& file, Config config, DecoderSpec description, std::string_view architecture);

  GgufFile& file;
  const Config config;  // of the text model
  const DecoderSpec spec;
  const std::string_view architecture;

  // By how a module's name ends. The longest ending that matches counts.
  std::map<std::string, TensorRule> rules;
  std::vector<int32_t> key_value_heads;  // by layer
  bool needs_head = false;               // llama.cpp cannot tie this family's head to the embedding
  bool has_windows = false;              // the file tells llama.cpp of the sliding windows
  bool is_loading = false;               // only the rules are wanted, and `file` is never written

  // Of a piece of the graph. The second refuses one that has no place.
  std::optional<TensorPlace> find_place(const std::string& name) const;
  TensorPlace place_of(const std::string& name, const Model& model) const;

  // Those of the last layer, which has full attention where the kinds of layer differ in their heads.
  const Heads& heads() const { return spec.layers.back().attention.heads; }

  std::string key(std::string_view name) const;
  void add_count(std::string_view name, int64_t value) const { file.add_count(key(name), value); }
  void add_real(std::string_view name, double value) const { file.add_real(key(name), value); }
  // A tensor that the checkpoint lacks.
  void add_vector(const std::string& name, std::vector<float> values) const;
  void add_zeros_to_each_block(std::string_view name, int64_t width) const;

  void rename(std::initializer_list<std::pair<const char*, const char*>> endings_and_names);
  void allow_missing_biases(std::initializer_list<const char*> endings);
  // For norms of 1 + w. It applies to the rules that exist so far.
  void add_one_to_norms();
  // Lathe rotates rows j and j + half of a head together. Some of llama.cpp's families rotate 2j and 2j + 1.
  void interleave_rotary_rows();
  // For the families whose every n-th layer is full, and whose others slide.
  void add_periodic_windows();
  // The n for which exactly every n-th layer is `marked`. Refuses layer_types if there is none.
  int64_t period_of(const std::function<bool(const LayerSpec&)>& marked) const;

  // `behaviour` is what llama.cpp does, such as "always scales attention".
  [[noreturn]] void refuse(const std::string& setting, std::string_view behaviour) const;
  void require_silu() const;
  void require_no_biases() const;
  void require_heads_to_fill_width() const;
};

// Adds the model's architecture and settings, and gives the rules for its tensors. Refuses by name a setting
// that llama.cpp would run differently. `model` must outlive the result.
GgufNetwork describe_network(GgufFile& file, const Model& model);

}  // namespace lathe
