#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>

#include "adapters/adapter.h"
#include "data/examples/packing.h"
#include "lathe/error.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/linear.h"
#include "runtime/memory_plan.h"
#include "runtime/session.h"
#include "support/models.h"
#include "support/watched_backend.h"

namespace lathe {
namespace {

Program program_for(const Model& model, const Backend& backend, Purpose purpose,
                    Recompute recompute = Recompute::none, bool pack = true) {
  return compile(model.graph(), {purpose, DType::f32, {160, 4, 160}, {160}, recompute, pack}, backend);
}

Batch batch_of(const std::vector<int64_t>& lengths, uint64_t key = 0) {
  Batch batch;
  for (const int64_t length : lengths) batch.add(fully_trained(random_ids(length + 1, key + length)), length);
  return batch;
}

void shift_trained(ParameterStore& store, uint64_t key, float stddev) {
  const Tensor masters = store.update_trained();
  std::vector<float> shift(masters.size());
  fill_normal(shift.data(), 0, masters.size(), key, stddev);
  for (int64_t i = 0; i < masters.size(); ++i) masters.row(0)[i] += shift[i];
}

std::vector<float> values_of(const Tensor& flat) { return {flat.row(0), flat.row(0) + flat.size()}; }

// Every op, dropout included, trained in full or through LoRA.
std::vector<Model> trainable_models() {
  std::vector<Model> models;
  for (const bool lora : {false, true}) {
    for (Model model :
         {tiny_model("qwen3",
                     R"({"attention_bias": true, "attention_dropout": 0.1, "tie_word_embeddings": true})"),
          tiny_model("gpt2", R"({"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1})")}) {
      lora ? add_adapter(model, {.rank = 3, .dropout = 0.2}) : train_everything(model.graph());
      models.push_back(std::move(model));
    }
  }
  return models;
}

std::vector<float> gradients_of(const Model& model, DeviceContext& device,
                                Recompute recompute = Recompute::none, bool pack = true) {
  Session session = model.make_session(device, 1);
  shift_trained(session.store(), 2, 0.05f);
  session.bind(program_for(model, *device.backend, Purpose::train, recompute, pack))
      ->run(batch_of({70, 1, 30}));
  return values_of(session.store().gradients());
}

TEST(Programs, GradientsAreTheSlopeOfTheLoss) {
  DeviceContext device({"reference"});
  for (const Model& model : trainable_models()) {
    Session session = model.make_session(device, 1);
    shift_trained(session.store(), 2, 0.05f);
    const auto executor = session.bind(program_for(model, *device.backend, Purpose::train));
    const auto loss = [&] {
      executor->run(batch_of({7, 3}));
      return executor->take_loss_sum();
    };
    loss();
    const std::vector<float> gradients = values_of(session.store().gradients()),
                             start = values_of(session.store().update_trained());
    for (int32_t index = 0; index < std::ssize(session.store().parameters()); ++index) {
      if (!session.store().parameters()[index].trained) continue;
      // Along one parameter's own gradient, the slope is that gradient's norm.
      const int64_t first = session.store().gradient(index).row(0) - session.store().gradients().row(0),
                    end = first + session.store().parameters()[index].size();
      double norm = 0;
      for (int64_t i = first; i < end; ++i) norm = std::hypot(norm, gradients[i]);
      const auto loss_at = [&](double distance) {
        float* masters = session.store().update_trained().row(0);
        for (int64_t i = first; i < end; ++i)
          masters[i] = static_cast<float>(start[i] + distance * gradients[i] / norm);
        return loss();
      };
      constexpr double kStep = 2e-3;
      // A loss near 60 is rounded to 4e-6, so the slope is known to about 2e-3.
      EXPECT_NEAR((loss_at(kStep) - loss_at(-kStep)) / (2 * kStep), norm, 5e-3 + 2e-3 * norm)
          << session.store().parameters()[index].name();
      loss_at(0);
    }
  }
}

TEST(Programs, RecomputationPackingAndThreadsDoNotChangeABit) {
  ::setenv("LATHE_PRODUCTS", "own", 1);
  DeviceContext one(on_cpu(1)), three(on_cpu(3));
  ::unsetenv("LATHE_PRODUCTS");
  for (const Model& model : trainable_models()) {
    const std::vector<float> expected = gradients_of(model, one);
    EXPECT_TRUE(gradients_of(model, three) == expected);
    EXPECT_TRUE(gradients_of(model, one, Recompute::cheap) == expected);
    EXPECT_TRUE(gradients_of(model, one, Recompute::mlp) == expected);
    EXPECT_TRUE(gradients_of(model, one, Recompute::blocks) == expected);
    EXPECT_TRUE(gradients_of(model, one, Recompute::none, false) == expected);
  }
}

TEST(Programs, RecomputationSavesMemoryAndFrozenWeightsGetNoGradient) {
  DeviceContext device(on_cpu());
  Model model = tiny_model("llama", R"({"num_hidden_layers": 12})");
  add_adapter(model, {.targets = {"layers.4.self_attn.q_proj", "layers.11.mlp.up_proj"}});
  const auto bytes = [&](Recompute level) {
    return program_for(model, *device.backend, Purpose::train, level).arena_bytes;
  };
  EXPECT_LT(bytes(Recompute::cheap), bytes(Recompute::none));
  EXPECT_LT(bytes(Recompute::mlp), bytes(Recompute::cheap));
  EXPECT_LT(bytes(Recompute::blocks), bytes(Recompute::none) / 2);
  const Program program = program_for(model, *device.backend, Purpose::train);
  for (const Node& node : program.graph.nodes) {
    EXPECT_FALSE(node.backward && node.block >= 0 && node.block < 4) << node.name;
    EXPECT_FALSE(node.is<LinearBackwardOp>() && node.get<LinearBackwardOp>().d_weight) << node.name;
  }
}

TEST(Programs, PackedExamplesCannotSeeTheirNeighbours) {
  DeviceContext device(on_cpu());
  for (const char* family : {"mistral", "gpt2"}) {
    const Model model = tiny_model(family);
    Session session = model.make_session(device, 1);
    const auto executor = session.bind(program_for(model, *device.backend, Purpose::score));
    const auto last_losses = [&](const Batch& batch) {
      executor->run(batch);
      const std::vector<float> losses = executor->read_output();
      return std::vector<float>(losses.end() - 90, losses.end());
    };
    Batch packed = batch_of({37, 90});
    const std::vector<float> beside = last_losses(packed);
    packed.ids[36] ^= 1;
    EXPECT_EQ(last_losses(packed), beside);
    EXPECT_THAT(last_losses(batch_of({90})), all_near(beside, 1e-5));
  }
}

TEST(Executor, AllocatesItsPlanAndThenNeitherAllocatesNorWaits) {
  WatchedDevice setup;
  WatchedBackend& watched = setup.backend();
  Model model = tiny_model("llama", R"({"hidden_size": 128, "intermediate_size": 256})");
  train_everything(model.graph());
  const Program program = program_for(model, watched, Purpose::train);
  const MemoryPlan plan = plan_memory({&program}, watched);
  Session session = model.make_session(setup.device, 1);
  const auto executor = session.bind(program);
  EXPECT_NEAR(static_cast<double>(watched.allocated) / static_cast<double>(plan.total() - plan.optimizer), 1,
              0.01);

  watched.allocated = watched.waits = 0;
  for (const std::vector<int64_t>& lengths : {std::vector<int64_t>{160}, {1}, {}, {3, 50, 9, 77}}) {
    executor->run(batch_of(lengths));
    session.store().update_trained();
  }
  EXPECT_EQ(watched.allocated, 0);
  EXPECT_EQ(watched.waits, 0);
  EXPECT_THROW(executor->run(batch_of({161})), Error);
}

RC_GTEST_PROP(ParameterStore, DerivedCopiesAreNeverStale, (bool lora)) {
  WatchedDevice setup;
  DeviceContext& device = setup.cpu;
  Model model = tiny_model("qwen2");
  lora ? add_adapter(model, {}) : train_everything(model.graph());
  uint64_t seed = 1;
  Session session = model.make_session(setup.device, seed);
  const auto executor = session.bind(program_for(model, setup.backend(), Purpose::score));
  for (const int action :
       *rc::gen::resize(6, rc::gen::container<std::vector<int>>(rc::gen::element(0, 1, 2)))) {
    const int64_t before = session.store().refreshes();
    if (action == 0) session.store().load(make_source({}, ++seed, device.threads));
    if (action == 1) shift_trained(session.store(), seed, 0.1f);
    executor->run(batch_of({9}));
    // Training an adapter leaves the frozen weights' copies alone.
    RC_ASSERT((session.store().refreshes() > before) == (action == 0 || (action == 1 && !lora)));

    Session fresh = model.make_session(device, seed);
    for (int32_t i = 0; i < std::ssize(session.store().parameters()); ++i) {
      if (!session.store().parameters()[i].trained) continue;
      const std::vector<float> values = session.store().read(i);
      fresh.store().update_trained();
      std::copy(values.begin(), values.end(), fresh.store().tensor({i}).row(0));
    }
    const auto expected = fresh.bind(program_for(model, *device.backend, Purpose::score));
    expected->run(batch_of({9}));
    RC_ASSERT(executor->read_output() == expected->read_output());
  }
}

// 48 x 1,024 rows of 50,257 logits pass 2^31.
TEST(CrossEntropy, TheLastOfManyRowsEqualsThatRowAlone) {
  DeviceContext device(on_cpu());
  Backend& backend = *device.backend;
  constexpr int64_t kRows = 48 * 1024, kVocabulary = 50257, kWidth = 2;
  std::vector<float> x(kRows * kWidth), weight(kVocabulary * kWidth), losses(kRows);
  std::vector<int32_t> targets(kRows, kVocabulary - 1);
  fill_normal(x.data(), 0, std::ssize(x), 1, 1);
  fill_normal(weight.data(), 0, std::ssize(weight), 2, 1);
  const auto last_loss = [&](int64_t rows) {
    const int64_t first = kRows - rows;
    const Args<LinearCrossEntropyOp> t{.x = Tensor::dense(&x[first * kWidth], rows, kWidth),
                                       .weight = Tensor::dense(weight.data(), kVocabulary, kWidth),
                                       .targets = Tensor::dense(targets.data(), rows, 1, DType::i32),
                                       .losses = Tensor::dense(&losses[first], rows, 1)};
    const int64_t bytes =
        backend.workspace_bytes(LinearCrossEntropyOp{}, as_list<LinearCrossEntropyOp, Tensor>(t), {});
    EXPECT_LT(bytes, 80 << 20);
    backend.run(LinearCrossEntropyOp{}, t, {backend.allocate(bytes).get()});
    return std::exchange(losses.back(), NAN);
  };
  EXPECT_FLOAT_EQ(last_loss(kRows), last_loss(1));
}

}  // namespace
}  // namespace lathe
