#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "chat/text_format.h"
#include "graph/layout_check.h"
#include "models/architecture.h"
#include "models/config.h"
#include "models/weights.h"
#include "runtime/session.h"

namespace lathe {

enum class AdapterKind : uint8_t { none, lora, llama_adapter, llama_adapter_v2 };

// Everything about a model that is not on a device. Its weights are mapped, not read.
struct Model {
  std::string name;         // a hub name or an absolute path; what adapters record as their base
  std::string pinned_name;  // with the hub commit, so that files fetched later belong to those fetched first
  std::shared_ptr<const Json> config, generation_config;
  Architecture architecture;
  NamedTensors tensors;  // a parameter that is not here starts from random values
  TextFormat text;       // its tokenizer is null if the model came without one
  std::vector<TokenId> stop_tokens;
  Path tokenizer_folder;  // where a missing tokenizer was looked for, if that is not `name`
  AdapterKind adapter = AdapterKind::none;
  CheckpointLayout checkpoint = {};

  // With random weights, stored as `stored` while they are frozen.
  static Model from_config(const Json& config, const std::string& origin, DType stored = DType::f32);

  Graph& graph() { return architecture.graph; }
  const Graph& graph() const { return architecture.graph; }
  int64_t parameter_count(bool trained_only = false) const;

  // Also takes the tokenizer's end tokens as stop tokens.
  void set_text(std::shared_ptr<const Tokenizer> tokenizer, std::optional<ChatTemplate> chat);
  void add_stop_token(TokenId id);
  // `text`, or an error that says what is missing.
  const TextFormat& required_text() const;

  // Refuses ids that the embedding has no row for. `where` names their source.
  void check_ids(std::span<const TokenId> ids, const std::string& where) const;
  // Refuses more tokens than the model has positions for.
  void check_length(int64_t length, const std::string& where) const;

  // Refuses a layout of ranks that it cannot run on, by the name of its family.
  void check_layout(const RankLayout& layout, Workload workload) const;

  // Puts the model on a device. `seed` initialises the parameters that `tensors` lacks.
  Session make_session(DeviceContext& device, uint64_t seed = 0,
                       std::optional<int64_t> zero_stage = {}) const;
  // The same for the parameters that `program` has, which on a tensor rank are its own parts.
  Session make_session(DeviceContext& device, const Program& program) const;
};

}  // namespace lathe
