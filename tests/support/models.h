#pragma once

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "checkpoints/load.h"
#include "core/json.h"
#include "core/random.h"
#include "data/examples/packing.h"
#include "graph/passes/adapt.h"
#include "models/model.h"
#include "runtime/device_context.h"

namespace lathe {

// The vocabulary of Tokenizer::bytes().
constexpr int64_t kTinyVocabulary = 257;

// Two layers, with weights large enough that mistakes show. `changes` is JSON that overrides settings.
inline Json tiny_config(const std::string& family, const std::string& changes = "{}") {
  Json config =
      parse_json(family == "gpt2" ? R"({"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 400,
                                                 "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0})"
                                  : R"({"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2,
                                                 "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 10,
                                                 "sliding_window": 70})",
                 "tiny");
  config["model_type"] = family;
  config["vocab_size"] = kTinyVocabulary;
  config["initializer_range"] = 0.2;
  config.update(parse_json(changes, "changes"));
  return config;
}

inline Model tiny_model(const std::string& family, const std::string& changes = "{}") {
  Model model = Model::from_config(tiny_config(family, changes), "tiny");
  model.set_text(Tokenizer::bytes(), {});
  return model;
}

// Writes the model as a published one would be.
inline void save_with_random_weights(Model model, DeviceContext& device, uint64_t seed, const Path& folder) {
  train_everything(model.graph());
  make_folder(folder);
  save_model(model, read_weights(model.make_session(device, seed).store()), folder);
}

// The same compute dtype on every machine.
inline DeviceOptions on_cpu(int threads = 2) { return {"cpu", DType::f32, threads}; }

inline std::vector<TokenId> random_ids(int64_t count, uint64_t key) {
  std::vector<TokenId> ids(count);
  for (int64_t i = 0; i < count; ++i) ids[i] = static_cast<TokenId>(random_bits(key, i) % 256);
  return ids;
}

inline auto all_near(const std::vector<float>& expected, double tolerance) {
  return testing::Pointwise(testing::FloatNear(static_cast<float>(tolerance)), expected);
}

}  // namespace lathe
