#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "formats/hub.h"
#include "models/architecture.h"
#include "models/weights.h"

namespace lathe {

// Everything about a model that is not on a device. Its weights are mapped, not read.
struct Model {
  std::string name;         // a hub name or an absolute path; what adapters record as their base
  std::string pinned_name;  // with the hub commit, so that files fetched later belong to those fetched first
  std::shared_ptr<const Json> config, generation_config;
  Architecture architecture;
  NamedTensors tensors;  // a parameter that is not here starts from random values
  TextFormat text;       // its tokenizer is null if the model came without one
  std::vector<TokenId> stop_tokens;

  // `name` is a folder, a hub name, a .pth or a program file. With less than ModelFiles::weights, the rest
  // may be left empty.
  static Model load(const std::string& name, ModelFiles needed = ModelFiles::weights);
  // With random weights, stored as `stored` while they are frozen.
  static Model from_config(const Json& config, const std::string& origin, DType stored = DType::f32);

  // Completes a load() that stopped short of the weights.
  void load_weights();

  Graph& graph() { return architecture.graph; }
  const Graph& graph() const { return architecture.graph; }
  int64_t parameter_count(bool trained_only = false) const;

  // Also takes the tokenizer's end tokens as stop tokens.
  void set_text(std::shared_ptr<const Tokenizer> tokenizer, std::optional<ChatTemplate> chat);
  // `text`, or an error that says what is missing.
  const TextFormat& required_text() const;

  // Refuses ids that the embedding has no row for. `where` names their source.
  void check_ids(std::span<const TokenId> ids, const std::string& where) const;
  // Refuses more tokens than the model has positions for.
  void check_length(int64_t length, const std::string& where) const;

  ParameterStore make_store(Backend& backend, ThreadPool& threads, uint64_t seed) const;
  // A folder that transformers loads, with the store's master weights.
  void save(const ParameterStore& store, const Path& folder) const;
};

// `name` is "bytes", a file, a folder or a hub name.
TextFormat load_text_format(const std::string& name);

}  // namespace lathe
