#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>

#include "adapters/adapter.h"
#include "graph/passes/pipeline/schedule.h"
#include "graph/passes/pipeline/stages.h"
#include "support/files.h"
#include "support/models.h"
#include "support/ranks.h"
#include "train/loop.h"

namespace lathe {
namespace {

RC_GTEST_PROP(Meshes, EachGroupHasTheRanksThatDifferOnlyOnItsAxis, ()) {
  const Parallelism split{*rc::gen::inRange(1, 3), *rc::gen::inRange(1, 3)};
  const int replicas = *rc::gen::inRange(1, 3);
  on_ranks(replicas * split.tensor * split.pipeline, [&](const std::shared_ptr<Ranks>& ranks) {
    const Mesh mesh(*ranks, split);
    for (const auto& [axis, coordinate] : {std::pair{MeshAxis::data, &MeshPosition::data},
                                           {MeshAxis::tensor, &MeshPosition::tensor},
                                           {MeshAxis::pipeline, &MeshPosition::pipeline}}) {
      MeshPosition theirs = mesh.position_of(ranks->rank());
      EXPECT_EQ(mesh.along(axis).rank(), theirs.*coordinate);
      theirs.*coordinate = 0;
      for (const std::vector<double>& rank :
           mesh.along(axis).all_gather(std::vector<double>{1.0 * ranks->rank()})) {
        EXPECT_EQ(rank[0], mesh.rank_at(theirs));
        ++(theirs.*coordinate);
      }
    }
    EXPECT_EQ(mesh.data().size(), replicas);
    EXPECT_EQ(mesh.replica().size(), split.ranks_per_replica());
  });
}

TEST(Meshes, RanksSendRoundARingAndSumInSixteenBits) {
  on_ranks(3, [&](const std::shared_ptr<Ranks>& ranks) {
    const std::unique_ptr<Communicator> link = connect_hosts(*ranks);
    int mine = ranks->rank(), theirs = -1;
    link->wait(link->send_receive({(mine + 1) % 3, &mine, 4}, {(mine + 2) % 3, &theirs, 4}));
    EXPECT_EQ(theirs, (mine + 2) % 3);
    // Added up in bf16, 256 + 1 + 1 would stay 256.
    std::vector<uint16_t> values(5, float_to_bf16(mine == 0 ? 256 : 1));
    link->wait(link->all_reduce(values.data(), 5, DType::bf16));
    EXPECT_THAT(values, testing::Each(float_to_bf16(258)));
  });
}

// A send ends only when its peer receives, as in NCCL, and each stage makes Pipeline::run()'s calls.
RC_GTEST_PROP(OneForwardOneBackward, NeverDeadlocksAndHoldsNoMoreThanItsSlots, ()) {
  const int stages = *rc::gen::inRange(1, 9), micro_batches = *rc::gen::inRange(1, 20);
  struct Stage {
    std::vector<StagePass> passes;
    size_t next = 0;
    int64_t in_flight = 0;
    bool has_sent = true, has_received = false;
  };
  std::vector<Stage> all;
  all.reserve(stages);
  for (int stage = 0; stage < stages; ++stage)
    all.push_back({one_forward_one_backward({stages, stage}, micro_batches)});
  const auto exists = [&](int stage) { return stage >= 0 && stage < stages; };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int stage = 0; stage < stages; ++stage) {
      Stage& s = all[stage];
      if (s.next == s.passes.size()) continue;
      const StagePass pass = s.passes[s.next];
      const int step = pass.backward ? -1 : 1;
      if (!s.has_received && exists(stage - step)) {
        Stage& sender = all[stage - step];
        if (sender.has_sent || sender.passes[sender.next - 1].backward != pass.backward) continue;
        RC_ASSERT(sender.passes[sender.next - 1].micro_batch == pass.micro_batch);
        moved = sender.has_sent = s.has_received = true;
      }
      if (!s.has_sent) continue;
      s = {s.passes, s.next + 1, s.in_flight + step, !exists(stage + step), false};
      RC_ASSERT(s.in_flight <= most_in_flight({stages, stage}));
      moved = true;
    }
  }
  for (const Stage& s : all)
    RC_ASSERT(std::ssize(s.passes) == 2 * micro_batches && s.next == s.passes.size() && s.has_sent);
}

Model staged_model(const std::string& changes, const std::string& family = "llama") {
  Json config = parse_json(changes, "changes");
  const char* layers = family == "gpt2" ? "n_layer" : "num_hidden_layers";
  if (!config.contains(layers)) config[layers] = 4;
  return tiny_model(family, config.dump());
}

TEST(Stages, ALargeHeadTakesTheLayersOffTheLastStage) {
  // A layer has 5,760 weights, and the head 24 for each token.
  const auto bounds = [](int vocabulary, int stages) {
    const std::string changes = fmt::format(R"({{"num_hidden_layers": 8, "vocab_size": {}}})", vocabulary);
    return balance_stages(Model::from_config(tiny_config("llama", changes), "tiny").graph(), stages, 1);
  };
  EXPECT_THAT(bounds(8, 2), testing::ElementsAre(0, 4, 8));
  EXPECT_THAT(bounds(960, 2), testing::ElementsAre(0, 6, 8));
  EXPECT_THAT(bounds(960, 3), testing::ElementsAre(0, 4, 8, 8));
  EXPECT_THAT(bounds(8, 8), testing::ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8));
  EXPECT_THAT([&] { bounds(8, 9); }, refuses_with("--pipeline-parallel 9", "only 8 layers"));
}

TEST(Stages, ActivationsFollowTheStageAndNotTheNumberOfMicroBatches) {
  const DeviceContext device(on_cpu(1));
  Model model = staged_model(R"({"num_hidden_layers": 16, "vocab_size": 8})");
  train_everything(model.graph());
  const auto activations = [&](int64_t batch, int stages) {
    std::vector<int64_t> bytes;
    const TrainPlan plan = plan_training(model.graph(), device, {.batch = batch, .max_tokens = 64}, 64, false,
                                         Cluster{stages, {.pipeline = stages}});
    bytes.reserve(plan.stages.size());
    for (const StagePlan& stage : plan.stages) bytes.push_back(stage.memory.activations);
    return bytes;
  };
  const std::vector<int64_t> few = activations(64, 4);
  EXPECT_EQ(activations(4096, 4), few);
  EXPECT_TRUE(std::ranges::is_sorted(few, std::greater()));
  // The first stage holds four micro-batches of a quarter of the layers.
  EXPECT_LT(static_cast<double>(few.front()), 1.1 * static_cast<double>(activations(64, 1).front()));
}

struct StagedJob {
  std::string family = "llama", changes = "{}";
  std::optional<LoraOptions> lora = {};
  DType compute_dtype = DType::f32;
  Recompute recompute = Recompute::none;
};

struct StagedOutcome {
  std::vector<float> figures;                     // losses and gradient norms
  std::map<int32_t, std::vector<float>> weights;  // trained ones
};

// Steps of 11, 1 and 5 rows of uneven length, and then validation. With one row, a second replica is idle.
StagedOutcome train_in_stages(const StagedJob& job, int stages, int replicas = 1, int64_t zero = 1) {
  std::vector<Example> examples;
  examples.reserve(11);
  for (int i = 0; i < 11; ++i) examples.push_back(fully_trained(random_ids(3 + i * 7 % 30, i)));
  StagedOutcome all;
  std::mutex mutex;
  on_ranks(stages * replicas, [&](const std::shared_ptr<Ranks>& ranks) {
    DeviceContext device({.device = "cpu",
                          .compute_dtype = job.compute_dtype,
                          .threads = 1,
                          .ranks = ranks,
                          .parallelism = {.pipeline = stages}});
    Model model = staged_model(job.changes, job.family);
    job.lora ? add_adapter(model, *job.lora) : train_everything(model.graph());
    const TrainOptions options{.batch = 11,
                               .max_tokens = 33,
                               .recompute = job.recompute,
                               .zero = zero,
                               .weight_decay = 0.1,
                               .epsilon = 1e-3};
    TrainPlan plan = plan_training(model.graph(), device, options, 32, true);
    Session session(device, plan.parameters(), make_source(model.tensors, 1, device.threads), zero);
    Trainer trainer(session, std::move(plan), options);
    StagedOutcome mine;
    for (const size_t count : {11, 1, 5}) {
      const StepResult step =
          run_one_step(trainer, batch_of_examples(std::span(examples).first(count)), 1, 0.01);
      for (const double figure : {step.loss, step.gradient_norm, step.balance_loss.value_or(0)})
        mine.figures.push_back(static_cast<float>(figure));
    }
    mine.figures.push_back(static_cast<float>(trainer.evaluate(examples)));
    for (int32_t i = 0; i < std::ssize(session.store().parameters()); ++i) {
      if (session.store().parameters()[i].trained) mine.weights[i] = session.store().read(i);
    }
    // All ranks report the same bits, and so do all holders of a weight, such as a tied one.
    const std::lock_guard lock(mutex);
    if (all.figures.empty()) all.figures = mine.figures;
    EXPECT_EQ(mine.figures, all.figures);
    for (const auto& [index, values] : mine.weights)
      EXPECT_TRUE(all.weights.try_emplace(index, values).first->second == values) << "parameter " << index;
  });
  return all;
}

void expect_alike(const StagedOutcome& actual, const StagedOutcome& expected) {
  EXPECT_THAT(actual.figures, all_near(expected.figures, 1e-4));
  ASSERT_EQ(actual.weights.size(), expected.weights.size());
  for (const auto& [index, values] : expected.weights)
    ASSERT_THAT(actual.weights.at(index), all_near(values, 1e-4)) << "parameter " << index;
}

TEST(Pipelines, TrainLikeOneRankAtEveryZeroStage) {
  for (const StagedJob& job :
       {StagedJob{"gpt2", R"({"attn_pdrop": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1})"},
        StagedJob{.changes = R"({"tie_word_embeddings": true})", .recompute = Recompute::blocks},
        StagedJob{.family = "qwen3", .lora = LoraOptions{.dropout = 0.1}, .recompute = Recompute::cheap}}) {
    const StagedOutcome alone = train_in_stages(job, 1);
    for (const auto& [stages, replicas, zero] :
         {std::array{3, 1, 0}, {2, 2, 0}, {4, 2, 1}, {2, 3, 2}, {3, 2, 3}}) {
      SCOPED_TRACE(fmt::format("{}: {} stages, {} replicas, ZeRO-{}", job.family, stages, replicas, zero));
      expect_alike(train_in_stages(job, stages, replicas, zero), alone);
    }
  }
}

TEST(Pipelines, TheBalanceLossSeesTheRoutersOfAllStages) {
  const StagedJob job{"qwen3_moe",
                      R"({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16,
                                       "output_router_logits": true, "router_aux_loss_coef": 0.5})"};
  const StagedOutcome alone = train_in_stages(job, 1);
  ASSERT_GT(alone.figures[2], 1);
  expect_alike(train_in_stages(job, 3), alone);
}

TEST(Pipelines, AStageMayHaveNothingToTrain) {
  for (const char* target : {"layers.0.mlp.up_proj", "layers.3.mlp.up_proj"}) {
    const StagedJob job{.lora = LoraOptions{.targets = {target}}};
    expect_alike(train_in_stages(job, 4, 2), train_in_stages(job, 1));
  }
}

// The same micro-batches get the same FP8 scales.
TEST(Pipelines, RoundAsOneRankDoesInEveryDtype) {
  for (const DType type : {DType::bf16, DType::e4m3}) {
    const StagedJob job{.changes = R"({"hidden_size": 32, "intermediate_size": 48, "head_dim": 8})",
                        .compute_dtype = type};
    const StagedOutcome staged = train_in_stages(job, 3), alone = train_in_stages(job, 1);
    EXPECT_EQ(staged.figures[0], alone.figures[0]);
    EXPECT_NEAR(staged.figures[1], alone.figures[1], 1e-4);
  }
}

}  // namespace
}  // namespace lathe
