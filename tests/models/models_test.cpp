#include <gtest/gtest.h>

#include "models/presets.h"
#include "support/files.h"
#include "support/models.h"

namespace lathe {
namespace {

TEST(Presets, HaveTheirPublishedSizes) {
  const auto count = [](const std::string& name) {
    return Model::from_config(config_of(name), name).parameter_count();
  };
  EXPECT_EQ(count("llama-135m"), 134'515'008);
  EXPECT_EQ(count("llama-1b"), 1'235'814'400);
  EXPECT_EQ(count("llama-7b"), 6'738'415'616);
  EXPECT_EQ(count("llama-13b"), 13'015'864'320);
  EXPECT_EQ(count("llama-30b"), 32'528'943'616);
  EXPECT_EQ(count("llama-65b"), 65'285'660'672);
  EXPECT_EQ(count("llama-70b"), 70'553'706'496);
  EXPECT_EQ(count("gpt-1.5b"), 1'440'328'704);
  EXPECT_THAT([&] { count("llama-8b"); }, refuses_with("llama-7b"));
}

TEST(Config, WhatWouldChangeTheResultIsRefusedByName) {
  for (const auto& [changes, name] : std::vector<std::pair<std::string, std::string>>{
           {R"({"rope_scaling": {"type": "dynamic", "factor": 2}})", "dynamic"},
           {R"({"rope_parameters": {"rope_type": "linear"}})", "factor"},
           {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
           {R"({"hidden_act": "mish"})", "hidden_act"},
           {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
           {R"({"layer_types": ["linear_attention", "full_attention"]})", "layer_types"},
           {R"({"num_key_value_heads": 3})", "num_key_value_heads"},
           {R"({"hidden_size": "24"})", "hidden_size"},
           {R"({"vocab_size": -1})", "vocab_size"},
           {R"({"model_type": "gemma"})", "gemma"}}) {
    EXPECT_THAT([text = changes] { tiny_model("llama", text); }, refuses_with(name));
  }
}

// Users' adapters hold this value, so its definition is frozen.
TEST(Fingerprint, VersionOneNeverChanges) {
  std::vector<float> values(300);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i) / 7;
  const std::string_view bytes(reinterpret_cast<const char*>(values.data()), 1200);
  EXPECT_EQ(fingerprint({{"b", {DType::f32, "F32", {300}, bytes}},
                         {"a", {DType::f32, "F32", {3}, bytes.substr(40, 12)}}}),
            "fbfe742dbb4f3390");
}

}  // namespace
}  // namespace lathe
