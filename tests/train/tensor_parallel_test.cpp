// A tensor rank's programs against one rank's. With LATHE_DEVICE=cuda, the ranks share one GPU.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <numeric>

#include "adapters/adapter.h"
#include "graph/passes/quantize.h"
#include "graph/passes/tensor/split.h"
#include "graph/tensor_part.h"
#include "ops/nn/attention.h"
#include "runtime/memory_plan.h"
#include "support/models.h"
#include "support/ranks.h"
#include "support/staged_backend.h"
#include "train/optimizer.h"

namespace lathe {
namespace {

struct SplitJob {
  std::string family = "llama", changes = "{}";
  bool lora = false;
  Recompute recompute = Recompute::none;
  bool weighs_tokens = false;
  DType compute_dtype = DType::f32;
  std::optional<Quantization> quantization;

  Graph graph() const {
    Model model = tiny_model(family, changes);
    lora ? add_adapter(model, {.dropout = 0.1}) : train_everything(model.graph());
    if (quantization) quantize(model.graph(), *quantization);
    // Biases and LoRA's B start at zero, which would hide mistakes.
    for (Parameter& parameter : model.graph().parameters) {
      if (parameter.initial.kind == Initial::Kind::constant && parameter.initial.scale == 0)
        parameter.initial = {Initial::Kind::normal, 0.1f};
    }
    return model.graph();
  }
};

struct RankOutcome {
  std::vector<float> numbers;  // each step's losses and norm, and then the scores
  std::vector<Parameter> parameters;
  std::vector<std::vector<float>> weights;
};

// 71 tokens, which no number of ranks divides, and then 2, which leaves some ranks without rows.
Batch batch_of_step(int64_t step) {
  Batch batch;
  for (const int64_t length : step == 1 ? std::vector<int64_t>{3} : std::vector<int64_t>{50, 23}) {
    Example example = fully_trained(random_ids(length, length + step));
    if (length > 9) std::fill_n(example.trained.begin(), 9, false);
    batch.add(example, length + step);
  }
  batch.loss_scale = 1 / static_cast<float>(batch.targets.size());
  return batch;
}

std::vector<RankOutcome> train_split(const SplitJob& job, int size) {
  const Graph whole = job.graph();
  std::vector<RankOutcome> outcomes(size);
  on_ranks(size, [&](const std::shared_ptr<Ranks>& ranks) {
    const char* other = std::getenv("LATHE_DEVICE");
    DeviceContext device({.device = "cpu",
                          .compute_dtype = job.compute_dtype,
                          .threads = 1,
                          .ranks = ranks,
                          .parallelism = {size, 1}},
                         other ? std::make_unique<StagedBackend>(other) : nullptr);
    const Graph graph = split_tensors(whole, {size, ranks->rank()});
    Session session(device, graph.parameters, make_source({}, 1, device.threads));
    CompileOptions how{Purpose::train, job.compute_dtype, {71, 2, 71}, {50}, job.recompute};
    how.weighs_tokens = job.weighs_tokens;
    how.temperature = job.weighs_tokens ? 0.7f : 1;
    const auto trainer = session.bind(compile(graph, how, session.backend()));
    Optimizer optimizer(session, {.weight_decay = 0.1, .epsilon = 1e-3});

    RankOutcome& outcome = outcomes[ranks->rank()];
    const Weigh weigh = [&](std::span<const float> log_probs, std::span<float> weights) {
      outcome.numbers.insert(outcome.numbers.end(), log_probs.begin(), log_probs.end());
      for (size_t i = 0; i < weights.size(); ++i) weights[i] = std::sin(log_probs[i]);
    };
    for (int64_t step = 0; step < 3; ++step) {
      trainer->run(batch_of_step(step), true, weigh);
      optimizer.launch(0.002);
      outcome.numbers.push_back(static_cast<float>(optimizer.finish()));
    }
    how.purpose = Purpose::score;
    how.weighs_tokens = false;
    session.bind(compile(graph, how, session.backend()))->run(batch_of_step(3), true, weigh);

    outcome.parameters = graph.parameters;
    for (int32_t i = 0; i < std::ssize(graph.parameters); ++i)
      outcome.weights.push_back(graph.parameters[i].trained ? session.store().read(i) : std::vector<float>());
  });
  return outcomes;
}

// Relative for numbers above 1.
double distance_between(const std::vector<float>& a, const std::vector<float>& b) {
  double largest = a.size() == b.size() ? 0 : INFINITY;
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    const double distance = std::abs(a[i] - b[i]) / std::max(1.0f, std::abs(b[i]));
    largest = std::isnan(distance) ? INFINITY : std::max(largest, distance);
  }
  return largest;
}

void expect_like_one_rank(const SplitJob& job, std::initializer_list<int> sizes, double tolerance = 1e-4) {
  const RankOutcome alone = train_split(job, 1).front();
  for (const int size : sizes) {
    SCOPED_TRACE(
        fmt::format("{} {} on {} ranks{}", job.family, job.changes, size, job.lora ? " with LoRA" : ""));
    const std::vector<RankOutcome> outcomes = train_split(job, size);
    EXPECT_LT(distance_between(outcomes[0].numbers, alone.numbers), tolerance);
    for (const RankOutcome& outcome : outcomes) EXPECT_TRUE(outcome.numbers == outcomes[0].numbers);
    for (size_t i = 0; i < alone.weights.size(); ++i) {
      if (alone.weights[i].empty()) continue;
      // Each element of the whole, from the first rank that holds it. Later ones must have the same bits.
      std::vector<int32_t> all(alone.weights[i].size());
      std::iota(all.begin(), all.end(), 0);
      std::vector<float> joined(all.size(), NAN);
      int64_t unequal = 0;
      for (const RankOutcome& outcome : outcomes) {
        std::vector<int32_t> places(outcome.weights[i].size());
        take_part(outcome.parameters[i], all.data(), places.data(), 4);
        for (size_t k = 0; k < places.size(); ++k) {
          const float earlier = std::exchange(joined[places[k]], outcome.weights[i][k]);
          unequal += !std::isnan(earlier) && earlier != outcome.weights[i][k];
        }
      }
      EXPECT_EQ(unequal, 0) << alone.parameters[i].name();
      EXPECT_LT(distance_between(joined, alone.weights[i]), tolerance) << alone.parameters[i].name();
    }
  }
}

constexpr const char* kSplitGpt =
    R"({"n_head": 4, "attn_pdrop": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1})";
constexpr const char* kSplitExperts =
    R"({"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16,
    "output_router_logits": true, "router_aux_loss_coef": 0.5})";

// 4 ranks share each of LLaMA's 2 KV heads, and 3 get uneven parts of GPT's 4 heads.
TEST(TensorParallel, TrainsLikeOneRank) {
  expect_like_one_rank({"llama", R"({"attention_bias": true, "mlp_bias": true})"}, {2, 4});
  expect_like_one_rank({"gpt2", kSplitGpt}, {3});
  expect_like_one_rank({"qwen3_moe", kSplitExperts}, {2, 4});
}

TEST(TensorParallel, LoraAndItsDropoutDoNotDependOnTheLayout) {
  expect_like_one_rank({.lora = true}, {2, 4});
  expect_like_one_rank({"qwen3_moe", kSplitExperts, true}, {2});
}

TEST(TensorParallel, Recomputes) {
  expect_like_one_rank({.recompute = Recompute::cheap}, {2});
  expect_like_one_rank({"gpt2", kSplitGpt, false, Recompute::blocks}, {2});
  expect_like_one_rank({"qwen3_moe", kSplitExperts, false, Recompute::blocks}, {2});
}

TEST(TensorParallel, TheLossTakesWeightsATemperatureAndACap) {
  const std::string capped =
      R"({"final_logit_softcapping": 3, "query_pre_attn_scalar": 10, "sliding_window_pattern": 2})";
  for (const bool lora : {false, true})
    expect_like_one_rank({.family = "gemma3_text", .changes = capped, .lora = lora, .weighs_tokens = true},
                         {2});
}

TEST(TensorParallel, SplitsEveryKindOfLayer) {
  const std::string delta = R"("head_dim": 16, "linear_num_key_heads": 4, "linear_num_value_heads": 8,
      "linear_key_head_dim": 6, "linear_value_head_dim": 4, "full_attention_interval": 2)";
  const std::string gemma = R"("num_hidden_layers": 4, "head_dim": 8, "global_head_dim": 16,
      "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
      "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 257)";
  for (const auto& [family, changes] : std::vector<std::pair<std::string, std::string>>{
           {"gpt_neox", R"({"num_key_value_heads": 4, "head_dim": 6, "rotary_pct": 1})"},
           {"phi3", "{}"},
           {"gpt_oss", R"({"num_local_experts": 4, "num_experts_per_tok": 2})"},
           {"lfm2",
            R"({"layer_types": ["conv", "full_attention"], "conv_bias": true, "block_multiple_of": 8})"},
           {"qwen3_5_text", "{" + delta + "}"},
           {"qwen3_5_moe_text", "{" + delta + R"(, "num_experts": 4, "num_experts_per_tok": 2,
               "moe_intermediate_size": 8, "shared_expert_intermediate_size": 16})"},
           {"gemma4_text", "{" + gemma + "}"},
           {"gemma4_text",
            "{" + gemma + R"(, "attention_k_eq_v": true, "num_global_key_value_heads": 1})"}}) {
    expect_like_one_rank({family, changes}, {2});
    expect_like_one_rank({family, changes, true}, {4});
  }
}

constexpr const char* kSplitWide = R"({"hidden_size": 64, "intermediate_size": 96, "head_dim": 16})";

// Each rank has FP8 scales of its own, and E4M3 keeps 4 bits.
TEST(TensorParallel, TrainsInFp8) {
  const SplitJob job{.changes = kSplitWide, .compute_dtype = DType::e4m3};
  const std::vector<float> alone = train_split(job, 1)[0].numbers, split = train_split(job, 2)[0].numbers;
  const auto mean = [](const std::vector<float>& numbers) {
    return std::accumulate(numbers.begin(), numbers.end(), 0.0) / static_cast<double>(numbers.size());
  };
  EXPECT_NEAR(mean(split) / mean(alone), 1, 0x1p-6);
  const size_t first_norm = batch_of_step(0).targets.size();
  EXPECT_NEAR(split[first_norm] / alone[first_norm], 1, 0x1p-4);
}

// The ranks' sums round once more than one rank's.
TEST(TensorParallel, TrainsInSixteenBits) {
  expect_like_one_rank({.changes = kSplitWide, .compute_dtype = DType::bf16}, {4}, 0x1p-4);
}

TEST(TensorParallel, QuantizedMatricesAreCutBetweenBlocks) {
  const SplitJob job{.changes = kSplitWide, .lora = true, .quantization = Quantization::int8};
  const Graph whole = job.graph();
  std::vector<int64_t> widths;
  for (const int64_t rank : {0, 1}) {
    for (const Parameter& parameter : split_tensors(whole, {2, rank}).parameters) {
      if (parameter.name() == "model.layers.0.mlp.down_proj.weight") widths.push_back(parameter.cols);
    }
  }
  EXPECT_THAT(widths, testing::ElementsAre(64, 32));
  EXPECT_THAT(why_not_split(whole, 4), testing::HasSubstr("blocks"));
  // Activations are rounded to 8 bits, which magnifies the sums' own rounding now and then.
  expect_like_one_rank(job, {2}, 0x1p-6);
}

TEST(TensorParallel, SaysWhatCannotBeSplit) {
  using testing::HasSubstr;
  EXPECT_THAT(why_not_split(SplitJob{}.graph(), 3), HasSubstr("2 key and value heads"));
  EXPECT_THAT(why_not_split(SplitJob{}.graph(), 8), HasSubstr("only 4 attention heads"));
  const SplitJob few{"qwen3_moe",
                     R"({"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8})"};
  EXPECT_THAT(why_not_split(few.graph(), 4), HasSubstr("only 3 experts"));
  EXPECT_THAT(why_not_split(SplitJob{"olmo3"}.graph(), 2), HasSubstr("OLMo 3"));
  EXPECT_THROW(split_tensors(few.graph(), {4, 0}), InputError);
}

TEST(TensorParallel, ARanksCacheHoldsOnlyItsOwnHeads) {
  DeviceContext device(on_cpu(1));
  const Graph whole = SplitJob{.changes = R"({"num_attention_heads": 6, "num_key_value_heads": 3})"}.graph();
  const auto cached_heads = [&](TensorRank rank) {
    const Program program = compile(split_tensors(whole, rank),
                                    {Purpose::decode, DType::f32, {8, 1, 1, 1}, {64}}, *device.backend);
    EXPECT_EQ(program.graph[program.graph.output].cols, kTinyVocabulary);
    const auto cache = std::ranges::find(program.graph.values, Storage::cache, &ValueInfo::storage);
    return cache->cols / (2 * 10 * kPageTokens);
  };
  EXPECT_EQ(cached_heads({1, 0}), 3);
  EXPECT_EQ(cached_heads({2, 0}), 2);
  EXPECT_EQ(cached_heads({2, 1}), 1);
  EXPECT_EQ(cached_heads({6, 5}), 1);
}

// The plan is what a session allocates. The second shape is mostly activations.
TEST(TensorParallel, FourRanksEachTrainInUnderThirtyPercentOfTheMemory) {
  DeviceContext device(on_cpu(1));
  for (const auto& [width, tokens] : {std::pair{2048, 512}, {512, 16384}}) {
    const Graph whole =
        SplitJob{"llama", fmt::format(R"({{"hidden_size": {}, "intermediate_size": {}, "head_dim": {},
        "num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 12, "vocab_size": 32000}})",
                                      width, 3 * width, width / 16)}
            .graph();
    const auto bytes_on = [&, rows = tokens](int64_t size) {
      const Program program = compile(split_tensors(whole, {size, 0}),
                                      {Purpose::train, DType::f32, {rows, 8, rows}, {512}}, *device.backend);
      return static_cast<double>(plan_memory({&program}, *device.backend).total());
    };
    EXPECT_LT(bytes_on(4) / bytes_on(1), 0.3) << width;
  }
}

}  // namespace
}  // namespace lathe
