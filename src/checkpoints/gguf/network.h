#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "formats/gguf.h"
#include "models/config.h"
#include "models/description.h"

namespace lathe {

// Changes a tensor's values in place. They come in the checkpoint's order, with any transposition undone.
using TensorEdit = std::function<void(std::span<float> values)>;

// What becomes of a module's tensors.
struct TensorRule {
  std::vector<std::string> names;   // GGUF's, without "blk.N."; each of several takes an equal part
  std::vector<int64_t> shape = {};  // under each name, if it is not the checkpoint's
  std::vector<TensorEdit> edits = {};
};

// A family states here how llama.cpp must be told about a model. It starts with LLaMA's tensor names.
struct GgufNetwork {
  GgufNetwork(GgufFile& file, Config config, const DecoderSpec& spec, std::string_view architecture);

  GgufFile& file;
  const Config config;  // of the text model
  const DecoderSpec& spec;
  const std::string_view architecture;

  // By how a module's name ends. The longest ending that matches counts.
  std::map<std::string, TensorRule> rules;
  std::vector<int32_t> key_value_heads;  // by layer
  bool needs_head = false;               // llama.cpp cannot tie this family's head to the embedding
  bool has_windows = false;              // the file tells llama.cpp of the sliding windows

  // Those of the last layer, which has full attention where the kinds of layer differ in their heads.
  const Heads& heads() const { return spec.layers.back().attention.heads; }

  std::string key(std::string_view name) const;
  void add_count(std::string_view name, int64_t value) const { file.add_count(key(name), value); }
  void add_real(std::string_view name, double value) const { file.add_real(key(name), value); }
  // A tensor that the checkpoint lacks.
  void add_vector(const std::string& name, std::vector<float> values) const;
  void add_zeros_to_each_block(std::string_view name, int64_t width) const;

  void rename(std::initializer_list<std::pair<const char*, const char*>> endings_and_names);
  void edit(const std::string& ending, TensorEdit edit) { rules.at(ending).edits.push_back(std::move(edit)); }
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

// Views the values as [any, first, second, run], and exchanges the two middle axes.
void swap_axes(std::span<float> values, int64_t first, int64_t second, int64_t run);

}  // namespace lathe
