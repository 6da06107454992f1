#include "runtime/session.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <array>
#include <cstring>

#include "adapters/adapter.h"
#include "lathe/error.h"
#include "ops/nn/attention.h"
#include "runtime/cache/kv_cache.h"
#include "runtime/memory_plan.h"
#include "support/models.h"
#include "support/watched_backend.h"

namespace lathe {
namespace {

constexpr std::array kPurposes{Purpose::train, Purpose::score, Purpose::decode};

Program program_with(const Model& model, const Backend& backend, Purpose purpose, int64_t tokens) {
  return compile(model.graph(), {purpose, DType::f32, {tokens, 2, tokens, 2}, {kPageTokens}}, backend);
}

// A program of a session. If it decodes, each run extends its one sequence.
class Runner {
 public:
  Runner(Session& session, const Program& program)
      : session_(session),
        purpose_(program.options.purpose),
        cache_(session.backend(), program, {1}),
        sequence_(cache_),
        executor_(session.bind(program, cache_.layers())) {}

  // The bits of the output, the summed loss and, for training, the gradients.
  std::vector<uint32_t> run(int64_t tokens, uint64_t key) {
    executor_->run(purpose_ == Purpose::decode ? next_tokens(tokens, key) : example(tokens, key));
    std::vector<float> values = executor_->read_output();
    values.push_back(static_cast<float>(executor_->take_loss_sum()));
    if (purpose_ == Purpose::train) {
      const Tensor gradients = session_.store().gradients();
      values.insert(values.end(), gradients.row(0), gradients.row(0) + gradients.size());
    }
    std::vector<uint32_t> bits(values.size());
    std::memcpy(bits.data(), values.data(), 4 * values.size());
    return bits;
  }

 private:
  static Batch example(int64_t tokens, uint64_t key) {
    Batch batch;
    batch.add(fully_trained(random_ids(tokens + 1, key)), key);
    return batch;
  }

  Batch next_tokens(int64_t tokens, uint64_t key) {
    if (sequence_.length() + tokens > kPageTokens) sequence_.truncate(0);
    sequence_.reserve(tokens);
    const auto count = static_cast<int32_t>(tokens);
    Batch batch{.ids = random_ids(tokens, key),
                .offsets = {0, count},
                .page_offsets = {0, 1},
                .pages = sequence_.pages(),
                .scored_rows = {count - 1}};
    for (int32_t i = 0; i < count; ++i)
      batch.positions.push_back(static_cast<int32_t>(sequence_.length()) + i);
    sequence_.append(batch.ids);
    return batch;
  }

  Session& session_;
  Purpose purpose_;
  KvCache cache_;
  KvCache::Sequence sequence_;
  std::shared_ptr<Executor> executor_;
};

Model model_to_interleave(int kind) {
  Model model = kind == 0   ? tiny_model("qwen3", R"({"attention_dropout": 0.1})")
                : kind == 1 ? tiny_model("gpt2", R"({"resid_pdrop": 0.1})")
                            : tiny_model("llama");
  kind == 2 ? add_adapter(model, {.rank = 3, .dropout = 0.2}) : train_everything(model.graph());
  return model;
}

// Programs are bound and dropped between runs, so the arena grows, shrinks and moves under the others.
RC_GTEST_PROP(Session, AnyInterleavingOfProgramsGivesTheBitsThatEachGivesAlone, ()) {
  const auto below = [](int limit) { return *rc::gen::resize(100, rc::gen::inRange(0, limit)); };
  WatchedDevice setup;
  const Model model = model_to_interleave(below(3));
  Session shared = model.make_session(setup.device, 1);
  std::array<Session, 3> separate{model.make_session(setup.device, 1), model.make_session(setup.device, 1),
                                  model.make_session(setup.device, 1)};
  std::array<std::optional<Runner>, 3> together, alone;
  for (uint64_t round = 0; round < 12; ++round) {
    const int which = below(3), action = below(6);
    if (!together[which] || action == 0) {
      const Program program = program_with(model, setup.backend(), kPurposes[which], 16 << below(4));
      together[which].emplace(shared, program);
      alone[which].emplace(separate[which], program);
    }
    if (action == 1) shared.trim_arena();
    // All ones is NaN in every type.
    if (action == 2) std::memset(shared.arena().data(), 0xff, shared.arena().size());
    const int64_t tokens = below(2) == 0 ? 1 : 1 + below(16);  // a decoding step of one token is recorded
    RC_ASSERT(together[which]->run(tokens, round) == alone[which]->run(tokens, round));
  }
}

TEST(Session, ProgramsTakeTheMemoryOfTheLargestAndThePlanSaysSo) {
  WatchedDevice setup;
  WatchedBackend& backend = setup.backend();
  Model model = tiny_model("llama", R"({"hidden_size": 128, "intermediate_size": 256})");
  train_everything(model.graph());
  std::vector<Program> programs;
  for (const int64_t tokens : {100, 200, 300, 50})
    programs.push_back(program_with(model, backend, Purpose::score, tokens));
  programs.push_back(program_with(model, backend, Purpose::train, 300));
  std::vector<const Program*> all;
  int64_t largest = 0;
  for (const Program& program : programs) {
    all.push_back(&program);
    largest = std::max(largest, program.arena_bytes);
  }
  const MemoryPlan plan = plan_memory(all, backend);
  EXPECT_EQ(plan.activations, largest);

  Session session = model.make_session(setup.device);
  std::vector<std::shared_ptr<Executor>> bound;
  for (const Program& program : programs) {
    const int64_t expected = session.arena().size() + session.arena_growth(program);
    bound.push_back(session.bind(program));
    EXPECT_EQ(session.arena().size(), expected);
  }
  EXPECT_EQ(session.arena().size(), largest);
  EXPECT_NEAR(static_cast<double>(backend.peak) / static_cast<double>(plan.total() - plan.optimizer), 1,
              0.01);

  bound.resize(2);
  session.trim_arena(largest);
  EXPECT_EQ(session.arena().size(), largest);
  session.trim_arena();
  EXPECT_EQ(session.arena().size(), programs[1].arena_bytes);
}

TEST(Session, AlternatingProgramsAllocatesNothingAndRecordsAgainOnlyWhenTheArenaMoves) {
  WatchedDevice setup;
  WatchedBackend& backend = setup.backend();
  const Model model = model_to_interleave(2);
  Session session = model.make_session(setup.device);
  Runner decoder(session, program_with(model, backend, Purpose::decode, 16));
  decoder.run(1, 0);
  Runner trainer(session, program_with(model, backend, Purpose::train, 64));
  backend.allocated = 0;
  for (uint64_t round = 0; round < 3; ++round) {
    decoder.run(1, round);
    trainer.run(40, round);
  }
  EXPECT_EQ(backend.allocated, 0);
  EXPECT_EQ(backend.recordings, 2);
}

TEST(Session, AnOutputIsGoneOnceAnotherProgramRunsButTheSummedLossStays) {
  WatchedDevice setup;
  const Model model = model_to_interleave(2);
  Session session = model.make_session(setup.device);
  const auto scorer = session.bind(program_with(model, setup.backend(), Purpose::score, 16));
  Batch batch;
  batch.add(fully_trained(random_ids(9, 1)), 0);
  scorer->run(batch);
  const double loss = scorer->take_loss_sum();

  scorer->run(batch);
  Runner trainer(session, program_with(model, setup.backend(), Purpose::train, 64));
  EXPECT_THROW(scorer->output(), Error) << "the arena has grown";
  EXPECT_EQ(scorer->take_loss_sum(), loss);

  scorer->run(batch);
  trainer.run(40, 2);
  EXPECT_THROW(scorer->output(), Error);
  EXPECT_EQ(scorer->take_loss_sum(), loss);
}

}  // namespace
}  // namespace lathe
