#include "checkpoints/load.h"

#include <gtest/gtest.h>

#include "adapters/adapter.h"
#include "ops/nn/linear.h"
#include "support/files.h"
#include "support/models.h"

namespace lathe {
namespace {

class Files : public testing::Test {
 protected:
  Files() { save_with_random_weights(tiny_model("llama"), device, 1, base); }

  void save_new_adapter(const LoraOptions& options) {
    Model model = load_model(base);
    add_adapter(model, options);
    make_folder(adapter);
    save_adapter(model, options, read_weights(model.make_session(device, 2).store()), adapter);
  }

  // Writes the file again under the names that `rename` gives; an empty name drops the tensor.
  static void rewrite(const Path& file, const std::function<std::string(const std::string&)>& rename,
                      DType dtype = DType::f32) {
    const TensorFiles old = read_safetensors(file);
    std::vector<TensorToWrite> tensors;
    for (const auto& entry : old.tensors) {
      const std::string_view bytes = entry.second.bytes;
      if (rename(entry.first).empty()) continue;
      tensors.push_back({rename(entry.first), dtype, entry.second.shape, [=](void* to) {
                           convert(to, dtype, bytes.data(), DType::f32, std::ssize(bytes) / 4);
                         }});
    }
    write_safetensors(file, tensors, old.metadata);
  }

  static void change(const Path& file, const std::string& changes) {
    Json json = read_json_object(file);
    json.update(parse_json(changes, "changes"));
    write_json(file, json);
  }

  void load() const { load_with_adapter({base, adapter}); }

  DeviceContext device{on_cpu()};
  TempFolder folder;
  const Path base = folder / "base", adapter = folder / "adapter";
};

TEST_F(Files, SavedWeightsComeBackExactly) {
  for (const char* family : {"qwen3", "gpt2"}) {
    save_with_random_weights(tiny_model(family), device, 5, folder / family);
    const Session before = tiny_model(family).make_session(device, 5);
    const Session after = load_model(folder / family).make_session(device, 6);
    for (int32_t i = 0; i < std::ssize(before.store().parameters()); ++i)
      EXPECT_EQ(after.store().read(i), before.store().read(i));
  }
}

TEST_F(Files, WeightsThatDoNotMatchTheConfigAreRefused) {
  const auto with = [&](const std::string& changes) {
    write_json(base / "config.json", tiny_config("llama", changes));
    return [&] { load_model(base); };
  };
  EXPECT_THAT(with(R"({"num_hidden_layers": 3})"), refuses_with("missing: model.layers.2."));
  EXPECT_THAT(with(R"({"num_hidden_layers": 1})"), refuses_with("unused: model.layers.1."));
  EXPECT_THAT(with(R"({"intermediate_size": 48})"), refuses_with("gate_proj.weight has shape [40, 24]"));
  EXPECT_THAT(with(R"({"tie_word_embeddings": true})"), refuses_with("tie_word_embeddings"));
}

TEST_F(Files, EndTokensAreTheUnionOfAllSourcesAndSurviveSaving) {
  change(base / "config.json", R"({"eos_token_id": 7})");
  change(base / "generation_config.json", R"({"eos_token_id": [8, 9]})");
  EXPECT_THAT(load_model(base).stop_tokens, testing::UnorderedElementsAre(7, 8, 9, 256));
  save_with_random_weights(load_model(base), device, 1, folder / "copy");
  EXPECT_EQ(read_json_object(folder / "copy/generation_config.json")["eos_token_id"].size(), 4);
}

TEST_F(Files, LoraOnQueriesAndValuesLeavesKeysAlone) {
  save_new_adapter({.targets = {"q_proj", "v_proj"}});
  const Model model = load_with_adapter({"", adapter});
  int adapted = 0;
  for (const Node& node : model.graph().nodes) {
    const auto* linear = node.op.get_if<LinearOp>();
    if (!linear || linear->lora.slices.empty()) continue;
    ++adapted;
    EXPECT_THAT(linear->lora.slices,
                testing::ElementsAre(testing::FieldsAre(0, 40, 0, 2), testing::FieldsAre(60, 20, 40, 2)));
  }
  EXPECT_EQ(adapted, 2);
  EXPECT_THAT([&] { save_new_adapter({.targets = {"c_attn"}}); }, refuses_with("c_attn", "q_proj"));
}

TEST_F(Files, MissingAndUnusedAdapterTensorsAreErrors) {
  save_new_adapter({});
  rewrite(adapter / "adapter_model.safetensors", [](const std::string& name) { return "extra." + name; });
  EXPECT_THAT([&] { load(); }, refuses_with("missing: base_model.", "unused: extra."));
  save_new_adapter({});
  rewrite(adapter / "adapter_model.safetensors",
          [](const std::string& name) { return name.ends_with("1.mlp.up_proj.lora_B.weight") ? "" : name; });
  EXPECT_THAT([&] { load(); },
              refuses_with("missing: base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"));
  change(adapter / "adapter_config.json", R"({"lora_bias": true})");
  EXPECT_THAT([&] { load(); }, refuses_with("lora_bias"));
}

TEST_F(Files, AnAdapterKnowsItsBase) {
  save_new_adapter({});
  rewrite(
      base / "model.safetensors", [](const std::string& name) { return name; }, DType::bf16);
  EXPECT_NO_THROW(load());
  save_with_random_weights(tiny_model("llama"), device, 99, base);
  EXPECT_THAT([&] { load(); }, refuses_with("--any-base"));
  EXPECT_NO_THROW(load_with_adapter({base, adapter, true}));
}

}  // namespace
}  // namespace lathe
