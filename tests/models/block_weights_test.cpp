// Models whose tensors are in block formats, against the same models with those tensors unpacked.
#include "models/block_weights.h"

#include "adapters/adapter.h"
#include "adapters/new_tokens.h"
#include "adapters/weight_views.h"
#include "formats/tensor_views.h"
#include "runtime/memory_plan.h"
#include "support/models.h"
#include "support/random_blocks.h"

namespace lathe {
namespace {

StoredTensor random_tensor(const BlockFormat& format, std::vector<int64_t> shape, uint64_t key) {
  const bool is_float = format.type == BlockType::f32;
  StoredTensor like{is_float ? DType::f32 : DType::blocks, std::string(format.name), std::move(shape)};
  like.format = is_float ? nullptr : &format;
  const std::string bytes = random_blocks(format, like.size(), key);
  const int64_t row_bytes = std::ssize(bytes) / like.row_count();
  const auto copy = [=](int64_t first, int64_t count, char* to) {
    bytes.copy(to, count * row_bytes, first * row_bytes);
  };
  return made_by(like, {row_bytes, copy, [] {}});
}

// Each matrix gets the next of some formats, so the pieces of a fused one differ. One has a column order.
Model model_in_blocks(const std::string& family) {
  using enum BlockType;
  Model model =
      tiny_model(family, family == "gpt2" ? R"({"n_embd": 32, "n_head": 2, "n_layer": 1})"
                                          : R"({"hidden_size": 256, "intermediate_size": 32, "head_dim": 8,
                                                          "num_hidden_layers": 1, "tie_word_embeddings": true})");
  const std::vector<BlockType> types{q6_k, q4_k, f32, q4_zp, q5_0, iq4_nl, fp8, q8_0};
  size_t next = 0;
  for (const Parameter& parameter : model.graph().parameters) {
    for (Piece piece : parameter.pieces) {
      const BlockFormat* format =
          &block_format(parameter.is_base_matrix() ? types[next++ % types.size()] : f32);
      if (piece.cols % format->width != 0) format = &block_format(q4_1);
      piece.transposed = piece.transposed && format->type == f32;
      StoredTensor& tensor = model.tensors[piece.name] =
          random_tensor(*format, stored_shape(parameter, piece), hash_text(piece.name));
      if (format->type != q4_zp) continue;
      std::vector<int32_t> order(piece.cols);
      for (int32_t j = 0; j < piece.cols; ++j) order[j] = static_cast<int32_t>(j * 5 % piece.cols);
      tensor.column_order = std::make_shared<const std::vector<int32_t>>(std::move(order));
    }
  }
  match_tensors(model.graph().parameters, model.tensors, "test", "");
  return model;
}

Model in_floats(Model model) {
  for (Parameter& parameter : model.graph().parameters) {
    for (Piece& piece : parameter.pieces) piece.format = nullptr;
  }
  return model;
}

Program lora_program(const Model& model, const Backend& backend) {
  return compile(model.graph(), {Purpose::train, DType::f32, {12, 1, 12, 1}, {12}}, backend);
}

// The losses, and then the gradients.
std::vector<float> lora_step(Model model, const std::string& device_name) {
  add_adapter(model, {.rank = 2});
  DeviceContext device({device_name, DType::f32, 2});
  Session session = model.make_session(device);
  const auto executor = session.bind(lora_program(model, session.backend()));
  Batch batch;
  batch.add(fully_trained(random_ids(13, 1)), 1);
  executor->run(batch);
  std::vector<float> results = executor->read_output();
  const Tensor gradients = session.store().gradients();
  results.insert(results.end(), gradients.row(0), gradients.row(0) + gradients.size());
  return results;
}

TEST(BlockWeights, TrainAsTheirUnpackedValuesDo) {
  for (const char* family : {"llama", "gpt2"}) {
    const Model model = model_in_blocks(family);
    const std::vector<float> expected = lora_step(in_floats(model), "reference");
    EXPECT_EQ(lora_step(model, "reference"), expected) << family;
    // The CPU rounds the inputs of its matmuls to int8.
    EXPECT_THAT(lora_step(model, "cpu"), all_near(expected, 0.05)) << family;
  }
}

TEST(BlockWeights, AreHeldOnceAndInTheirOwnSize) {
  Model model = model_in_blocks("llama");
  int64_t stored = 0;
  for (const auto& [name, tensor] : model.tensors) stored += tensor.row_count() * tensor.row_bytes();
  add_adapter(model, {.rank = 2});
  const DeviceContext device(on_cpu());
  const Program program = lora_program(model, *device.backend);
  const int64_t held = plan_memory({&program}, *device.backend).frozen_weights;
  // Rows are padded to whole panels.
  EXPECT_GE(held, stored);
  EXPECT_LT(held, stored * 5 / 4);
}

TEST(BlockWeights, AChangedTableIsNotRoundedAgain) {
  Model model = model_in_blocks("llama");
  const Parameter& table = model.graph().parameters[model.architecture.embedding];
  ASSERT_TRUE(table.in_blocks());
  const std::vector<float> before = values_of(model.tensors.at(table.name()));
  add_tokens(model, {"<new>"});
  EXPECT_FALSE(table.in_blocks());
  std::vector<float> after = values_of(model.tensors.at(table.name()));
  after.resize(before.size());
  EXPECT_EQ(after, before);
}

// GPT-2's and gpt-oss's floating-point tensors are transposed, and blocks never are.
TEST(BlockWeights, MergeIntoTheFamilysOwnOrientation) {
  constexpr int64_t kOut = 5, kIn = 32;
  const BlockFormat &floats = block_format(BlockType::f32), &format = block_format(BlockType::q5_1);
  for (const int64_t experts : {1, 2}) {
    const StoredTensor weight =
        random_tensor(format, experts > 1 ? std::vector{experts, kOut, kIn} : std::vector{kOut, kIn}, 1);
    LoraUpdate update{random_tensor(floats, {experts, kIn}, 2), random_tensor(floats, {kOut, experts}, 3)};
    update.scale = 2;
    update.transposed = false;
    const std::vector<float> plain = values_of(merged(weight, update));
    update.transposed = true;
    const std::vector<float> transposed = values_of(merged(weight, update));
    for (int64_t i = 0; i < experts * kOut * kIn; ++i)
      EXPECT_NEAR(transposed[i - i % (kOut * kIn) + i % kIn * kOut + i / kIn % kOut], plain[i], 1e-6);
  }
}

}  // namespace
}  // namespace lathe
