#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "adapters/adapter.h"
#include "graph/passes/llama_adapter.h"
#include "lathe/error.h"
#include "ops/nn/rope.h"
#include "runtime/micro_batches.h"
#include "support/hybrid_graph.h"
#include "support/models.h"
#include "support/ranks.h"

namespace lathe {
namespace {

constexpr int64_t kLongestInGroup = 120;

// Between them they have every op that looks at other tokens, and both a trained and a frozen head.
const std::vector<Model>& models_for_groups() {
  static const std::vector<Model> models = [] {
    std::vector<Model> all{
        tiny_model("gpt2", R"({"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1})"),
        tiny_model("gpt_oss", R"({"sliding_window": 20, "num_local_experts": 4, "num_experts_per_tok": 2})"),
        tiny_model("llama"), tiny_model("mistral", R"({"sliding_window": 9})"), tiny_model("llama")};
    all[2].graph() = hybrid_graph({}, kTinyVocabulary);
    for (size_t i = 0; i < 3; ++i) train_everything(all[i].graph());
    add_adapter(all[3], {.rank = 3, .dropout = 0.2});
    add_llama_adapter(all[4].graph(), {.length = 3, .first_layer = 0, .rescales = true});
    return all;
  }();
  return models;
}

ExampleGroup group_of(int64_t prompt, const std::vector<int64_t>& answers, int64_t first_index) {
  ExampleGroup group;
  for (const int64_t answer : answers) {
    const int64_t index = first_index + std::ssize(group.examples);
    Example example{random_ids(prompt, first_index), std::vector<bool>(prompt)};
    for (const TokenId id : random_ids(answer, 1000 + index)) {
      example.ids.push_back(id);
      example.trained.push_back(id % 7 != 0);  // as if the others were a tool's output
    }
    group.examples.push_back(std::move(example));
    group.indices.push_back(index);
    group.keys.push_back(random_bits(5, index));
  }
  return group;
}

CompileOptions training_with(int64_t tokens, int64_t sequences) {
  return {Purpose::train, DType::f32, {tokens, sequences, tokens}, {kLongestInGroup}};
}

// Adapters start as no change, which would leave half their gradients zero.
void shift_adapter(const Model& model, ParameterStore& store) {
  if (model.parameter_count(true) == model.parameter_count()) return;
  const Tensor masters = store.update_trained();
  std::vector<float> shift(masters.size());
  fill_normal(shift.data(), 0, masters.size(), 2, 0.05f);
  for (int64_t i = 0; i < masters.size(); ++i) masters.row(0)[i] += shift[i];
}

// A signed weight that depends on the whole answer, as DPO's does.
float weight_for(std::span<const float> log_probs, size_t token) {
  const float mean =
      std::accumulate(log_probs.begin(), log_probs.end(), 0.0f) / static_cast<float>(log_probs.size());
  return std::sin(mean + log_probs[token]);
}

struct GroupsResult {
  std::map<int64_t, std::vector<float>> log_probs;  // by example
  std::vector<std::vector<float>> gradients;        // by trained parameter, the part that this rank holds
  std::vector<ElementRange> parts;
};

GroupsResult train_on(Session& session, const Model& model, const CompileOptions& options,
                      std::span<const ExampleGroup> groups) {
  const auto executor = session.bind(compile(model.graph(), options, session.backend()));
  std::vector<Batch> batches = pack_groups(groups, executor->program().options, false);
  if (batches.empty()) batches.emplace_back();
  GroupsResult result;
  for (Batch& batch : batches) {
    batch.loss_scale = 0.25f;
    executor->run(
        batch, &batch == &batches.back(), [&](std::span<const float> all, std::span<float> weights) {
          for (const Batch::Member& member : batch.examples) {
            const std::span<const float> own = all.subspan(member.first_scored, member.scored);
            EXPECT_TRUE(result.log_probs.emplace(member.index, std::vector(own.begin(), own.end())).second);
            for (size_t i = 0; i < own.size(); ++i) weights[member.first_scored + i] = weight_for(own, i);
          }
        });
  }
  ParameterStore& store = session.store();
  store.finish_gradients();
  for (int32_t index = 0; index < std::ssize(store.parameters()); ++index) {
    if (!store.parameters()[index].trained) continue;
    const ElementRange part = result.parts.emplace_back(store.held_by(session.device().ranks->rank(), index));
    const float* held = store.gradients().row(0) + store.offset_of(index);
    result.gradients.emplace_back(held, held + part.count);
  }
  return result;
}

GroupsResult train_on(DeviceContext& device, const Model& model, const CompileOptions& options,
                      std::span<const ExampleGroup> groups) {
  Session session = model.make_session(device, 1);
  shift_adapter(model, session.store());
  return train_on(session, model, options, groups);
}

// One example at a time with nothing shared, scored in one pass and trained with fixed weights in another.
GroupsResult train_plainly(const Model& model, DeviceContext& device, std::vector<ExampleGroup> groups) {
  const CompileOptions alone = training_with(kLongestInGroup, 1);
  const GroupsResult scored = train_on(device, model, alone, groups);
  for (ExampleGroup& group : groups) {
    for (size_t i = 0; i < group.examples.size(); ++i) {
      size_t token = 0;
      for (const bool trained : group.examples[i].trained)
        group.examples[i].weights.push_back(
            trained ? weight_for(scored.log_probs.at(group.indices[i]), token++) : 0);
    }
  }
  return train_on(device, model, alone, groups);
}

// A gradient that is zero but for rounding, such as that of a key's bias, is held to the floor.
bool have_close_gradients(const GroupsResult& actual, const GroupsResult& whole) {
  for (size_t i = 0; i < whole.gradients.size(); ++i) {
    float largest = 0.1f;
    for (const float value : whole.gradients[i]) largest = std::max(largest, std::abs(value));
    const auto first = whole.gradients[i].begin() + actual.parts.at(i).first;
    const std::vector<float> expected(first, first + actual.parts[i].count);
    if (!testing::Value(actual.gradients[i], all_near(expected, 1e-4 * largest))) return false;
  }
  return true;
}

RC_GTEST_PROP(Groups, SharingTheBudgetAndLateWeightsChangeOnlyRounding, ()) {
  const auto between = [](int64_t low, int64_t high) {
    return *rc::gen::resize(100, rc::gen::inRange(low, high + 1));
  };
  const Model& model = models_for_groups()[between(0, std::ssize(models_for_groups()) - 1)];
  std::vector<ExampleGroup> groups;
  for (int64_t count = between(1, 2); count > 0; --count) {
    std::vector<int64_t> answers(between(1, 4));
    for (int64_t& answer : answers) answer = between(0, 1) ? between(0, 3) : between(1, 40);
    groups.push_back(group_of(between(1, 80), answers, 10 * count));
  }
  CompileOptions options = training_with(between(1, 3) * kLongestInGroup, between(1, 8));
  options.shares_prompts = options.weighs_tokens = true;
  options.recompute = static_cast<Recompute>(between(0, 2));

  static DeviceContext device(on_cpu(1));
  const GroupsResult actual = train_on(device, model, options, groups),
                     expected = train_plainly(model, device, groups);
  RC_ASSERT(actual.log_probs.size() == expected.log_probs.size());
  for (const auto& [index, log_probs] : expected.log_probs)
    RC_ASSERT(testing::Value(actual.log_probs.at(index), all_near(log_probs, 1e-5)));
  RC_ASSERT(have_close_gradients(actual, expected));
}

TEST(Groups, ThreadsDoNotChangeABit) {
  ::setenv("LATHE_PRODUCTS", "own", 1);
  DeviceContext one(on_cpu(1)), three(on_cpu(3));
  ::unsetenv("LATHE_PRODUCTS");
  const Model& model = models_for_groups()[0];
  const std::vector<ExampleGroup> groups{group_of(70, {50, 40, 3, 50, 50, 33}, 0), group_of(9, {2, 5}, 10)};
  CompileOptions options = training_with(400, 16);
  options.shares_prompts = options.weighs_tokens = true;
  EXPECT_TRUE(train_on(one, model, options, groups).gradients ==
              train_on(three, model, options, groups).gradients);
}

TEST(Groups, LateWeightsWorkAtEveryZeroStageBesideAnEmptyRank) {
  const std::vector<ExampleGroup> groups{group_of(30, {5, 9, 2}, 0)};
  for (const size_t which : {0, 3}) {
    const Model& model = models_for_groups()[which];
    CompileOptions options = training_with(kLongestInGroup, 4);
    options.shares_prompts = options.weighs_tokens = true;
    DeviceContext alone(on_cpu(1));
    Session whole = model.make_session(alone, 1);
    const GroupsResult expected = train_on(whole, model, options, groups);
    for (const int64_t stage : {1, 2, 3}) {
      options.sharding = {2, stage};
      on_ranks(2, [&](const std::shared_ptr<Ranks>& ranks) {
        DeviceContext device({.device = "cpu", .compute_dtype = DType::f32, .threads = 1, .ranks = ranks});
        Session session = model.make_session(device, 1, stage);
        const GroupsResult actual = train_on(session, model, options, std::span(groups).first(ranks->rank()));
        EXPECT_TRUE(have_close_gradients(actual, expected)) << "stage " << stage;
      });
    }
  }
}

std::vector<size_t> rows_of_batches(const ExampleGroup& group, int64_t budget, bool shares,
                                    bool whole = false) {
  CompileOptions options = training_with(budget, 8);
  options.shares_prompts = shares;
  std::vector<size_t> rows;
  for (const Batch& batch : pack_groups({&group, 1}, options, whole)) rows.push_back(batch.ids.size());
  return rows;
}

TEST(Groups, APromptIsHeldOnceInEachMicroBatch) {
  ExampleGroup group = group_of(51, {10, 10, 10, 10}, 0);
  for (Example& example : group.examples)
    std::fill(example.trained.begin() + 51, example.trained.end(), true);
  EXPECT_EQ(rows_needed(group.examples, true), 90);
  EXPECT_EQ(rows_needed(group.examples, false), 240);
  EXPECT_THAT(rows_of_batches(group, 90, true), testing::ElementsAre(90));
  EXPECT_THAT(rows_of_batches(group, 89, true), testing::ElementsAre(70, 70));
  EXPECT_THAT(rows_of_batches(group, 60, true), testing::ElementsAre(60, 60, 60, 60));
  EXPECT_THAT(rows_of_batches(group, 120, false), testing::ElementsAre(120, 120));
  EXPECT_THAT(rows_of_batches(group, 240, false, true), testing::ElementsAre(240));
  EXPECT_THROW(rows_of_batches(group, 89, true, true), Error);
  ++group.examples[2].ids[20];
  EXPECT_EQ(shared_rows(group.examples), 20);
}

TEST(Groups, RecurrentLayersAndLongRopeDoNotShare) {
  EXPECT_FALSE(can_share_prompts(hybrid_graph({}, 9), 100));
  Graph attending = hybrid_graph({.state = false}, 9);
  EXPECT_TRUE(can_share_prompts(attending, 100));
  rope_table({attending}, {.frequencies = {1}, .long_frequencies = {0.5}, .short_length = 100});
  EXPECT_TRUE(can_share_prompts(attending, 100));
  EXPECT_FALSE(can_share_prompts(attending, 101));
}

TEST(Groups, AProgramThatDoesNotShareRefusesASharedPrompt) {
  DeviceContext device(on_cpu(1));
  const Model& model = models_for_groups()[0];
  Session session = model.make_session(device, 1);
  CompileOptions options = training_with(kLongestInGroup, 4);
  const auto executor = session.bind(compile(model.graph(), options, *device.backend));
  options.shares_prompts = true;
  EXPECT_THROW(executor->run(pack_groups(std::vector{group_of(9, {4, 4}, 0)}, options, true).at(0)), Error);
}

}  // namespace
}  // namespace lathe
