// How the CPU's ops divide among 64 threads, by counting and not by timing. The real scheduler hands out the
// real tasks, to simulated threads whose clocks advance by the counted work. An op's longest path is its
// serial work plus, for each loop, the clock of the thread that finishes last. LATHE_PRINT_PATHS=1 prints
// them all.
#include <cstdlib>
#include <map>
#include <queue>

#include "core/error.h"
#include "generate/decoder.h"
#include "generate/sampling/sampler.h"
#include "models/presets.h"
#include "support/counted_kernels.h"
#include "support/forwarding_backend.h"
#include "support/models.h"
#include "train/loop.h"
#include "train/method.h"

namespace lathe {
namespace {

constexpr int kManyThreads = 64;
// Tasks come in whole numbers, so the last round of a loop is rarely full.
constexpr double kLeastBusyShare = 2.0 / 3;
// In microseconds. Starting and joining 64 threads takes about as long, so dividing further would not pay.
constexpr double kShortestPath = 5;

struct OpCost {
  double work = 0, path = 0;
  int64_t loops = 0, tasks = 0;
};

class CountingBackend : public ForwardingBackend {
 public:
  CountingBackend(Backend& inner, OpCost& current, std::map<std::string, OpCost>& by_op)
      : ForwardingBackend(inner), current_(current), by_op_(by_op) {}

  void launch(const Op& op, std::span<const Tensor> operands, const Launch& how) override {
    std::string name(op.name());
    for (size_t i = 0; i < operands.size(); ++i) {
      const OperandRole role = op.operands()[i].role;
      if (operands[i] && (role == OperandRole::weight || role == OperandRole::backward_weight)) {
        name += fmt::format(" {}x{}", operands[i].rows, operands[i].cols);
        break;
      }
    }
    count(name, [&] { inner().launch(op, operands, how); });
  }

  bool can_record() const override { return true; }
  std::function<void()> record(std::span<const Instruction> program) override {
    return [this, step = inner().record(program)] { count("decoding step", step); };
  }

 private:
  void count(const std::string& name, const std::function<void()>& run) {
    current_ = {};
    counted_work = 0;
    run();
    OpCost& total = by_op_[name];
    total.work += counted_work;
    total.path += current_.path + counted_work - current_.work;
    total.loops += std::max<int64_t>(current_.loops, 1);
    total.tasks += current_.tasks;
  }

  OpCost& current_;  // its loops alone
  std::map<std::string, OpCost>& by_op_;
};

// llama-135m with one block, since the others repeat it.
Model one_block(int64_t vocabulary = 49152) {
  Json config = config_of("llama-135m");
  config["num_hidden_layers"] = 1;
  config["vocab_size"] = vocabulary;
  return Model::from_config(config, "one block", DType::bf16);
}

// The parameter is the lanes of a vector: AVX2 in f32, or AVX-512 in bf16.
class ManyThreads : public testing::TestWithParam<int> {
 protected:
  Session session_of(const Model& model) {
    return {device_, model.graph().parameters, [](const Parameter&, void*) {}};
  }

  void train(const Model& model, int64_t sequences, int64_t length) {
    const TrainOptions options{.batch = sequences};
    TrainPlan plan = plan_training(model.graph(), device_, options, length, false);
    Session session = session_of(model);
    Trainer trainer(session, std::move(plan), options);
    const auto batch = [&](int64_t) {
      return StepBatch{sequences,
                       [&](int64_t index) { return fully_trained(random_ids(length + 1, index)); }};
    };
    // The second step also packs the weights that the first has changed.
    run_steps(trainer, {batch}, 1, 2,
              {.learning_rate = [](int64_t) { return 1e-4; },
               .after_step =
                   [&](const StepReport& report) {
                     if (report.step == 1) by_op_.clear();
                   }});
  }

  // Adds tokens to sequences that hold `context`, and samples from each.
  void extend(const Model& model, int64_t count, int64_t context, int64_t tokens) {
    Session session = session_of(model);
    Decoder decoder(session, plan_decoding(model, device_, {count, context + tokens}));
    std::vector<KvCache::Sequence> sequences(count, KvCache::Sequence(decoder.cache()));
    const std::vector<TokenId> ids = random_ids(tokens, 0);
    std::vector<Extension> extensions;
    for (KvCache::Sequence& sequence : sequences) {
      ASSERT_TRUE(sequence.reserve(context + tokens));
      sequence.append(random_ids(context, extensions.size()));
      extensions.push_back({&sequence, ids});
    }
    by_op_.clear();
    const Tensor logits = decoder.extend(extensions);
    Sampler sampler(device_, count, context + tokens, logits.cols);
    for (int32_t row = 0; row < count; ++row) sampler.add({.row = row, .temperature = 1}, {}, 0);
    sampler.sample(logits);
  }

  // `flops` of matmuls must have been counted, or some kernel has escaped the count.
  void expect_busy_threads(double flops) const {
    OpCost all;
    const auto print = [](const std::string& name, const OpCost& cost) {
      if (!std::getenv("LATHE_PRINT_PATHS") || cost.path == 0) return;
      fmt::print("{:36} {:4} loops {:6} tasks, work {:9.0f}, path {:7.1f}, {:3.0f}% busy\n", name, cost.loops,
                 cost.tasks, cost.work, cost.path, 100 * cost.work / kManyThreads / cost.path);
    };
    for (const auto& [name, cost] : by_op_) {
      print(name, cost);
      EXPECT_LE(cost.path, cost.work / kManyThreads / kLeastBusyShare + kShortestPath * cost.loops) << name;
      all = {all.work + cost.work, all.path + cost.path, all.loops + cost.loops, all.tasks + cost.tasks};
    }
    print("all", all);
    EXPECT_GE(all.work, flops / 1e5);
  }

  // A block's weights and the head's.
  static constexpr double kBlockFlops = 2.0 * 576 * (960 + 576 + 3 * 1536), kHeadFlops = 2.0 * 576 * 49152;

 private:
  // The thread whose clock is earliest takes the next task.
  void simulate(const std::function<bool(int)>& next_task) {
    using Clock = std::pair<double, int>;
    std::priority_queue<Clock, std::vector<Clock>, std::greater<>> clocks;
    for (int thread = 0; thread < kManyThreads; ++thread) clocks.emplace(0, thread);
    double last = 0;
    for (; !clocks.empty(); clocks.pop()) {
      const auto [now, thread] = clocks.top();
      const double before = counted_work;
      last = now;
      if (!next_task(thread)) continue;
      // Taking a task is never quite free, or one thread would take all the empty ones.
      clocks.emplace(now + counted_work - before + 1e-6, thread);
      current_.work += counted_work - before;
      ++current_.tasks;
    }
    current_.path += last;
    ++current_.loops;
  }

  OpCost current_;
  std::map<std::string, OpCost> by_op_;
  const cpu::VectorKernels kernels_ = counted_kernels(GetParam());
  ThreadPool threads_{kManyThreads,
                      [this](const std::function<bool(int)>& next_task) { simulate(next_task); }};
  const std::unique_ptr<Backend> cpu_ = cpu::open(threads_, kernels_, cpu::MatmulProvider::own);
  DeviceContext device_{{"cpu", cpu_->default_compute_dtype(), 1},
                        std::make_unique<CountingBackend>(*cpu_, current_, by_op_)};
};

TEST_P(ManyThreads, Lora) {
  Model model = one_block();
  apply_method(model, Method::lora, {}, {});
  train(model, 8, 128);
  expect_busy_threads(1024 * (1.5 * kBlockFlops + 2 * kHeadFlops));
}

TEST_P(ManyThreads, LoraOnALongSequence) {
  Model model = one_block();
  apply_method(model, Method::lora, {}, {});
  train(model, 1, 4096);
  expect_busy_threads(4096 * (1.5 * kBlockFlops + 2 * kHeadFlops + 3 * 2 * 576 * 4096));
}

TEST_P(ManyThreads, Pretraining) {
  Model model = one_block();
  train_everything(model.graph());
  train(model, 4, 256);
  expect_busy_threads(1024 * 3 * (kBlockFlops + kHeadFlops));
}

TEST_P(ManyThreads, Prefill) {
  extend(one_block(), 1, 0, 512);
  expect_busy_threads(512 * kBlockFlops);
}

TEST_P(ManyThreads, Rollouts) {
  extend(one_block(), 64, 100, 1);
  expect_busy_threads(64 * (kBlockFlops + kHeadFlops));
}

// The step counts as one op, so a head of full size would hide the block.
TEST_P(ManyThreads, DecodingInALongContext) {
  extend(one_block(49152 / 30), 1, 4096, 1);
  expect_busy_threads(kBlockFlops + 4 * 576 * 4096);
}

TEST_P(ManyThreads, DecodingWithTheWholeVocabulary) {
  extend(one_block(), 1, 100, 1);
  expect_busy_threads(kBlockFlops + kHeadFlops);
}

Model experts_block() {
  Json config = config_of("qwen3_moe-300m");
  config["num_hidden_layers"] = 1;
  config["vocab_size"] = 4096;
  return Model::from_config(config, "one block", DType::bf16);
}

TEST_P(ManyThreads, LoraWithExperts) {
  Model model = experts_block();
  apply_method(model, Method::lora, {}, {});
  train(model, 8, 128);
  expect_busy_threads(1024 * 2 * 2.0 * 8 * 3 * 1024 * 384);
}

TEST_P(ManyThreads, DecodingWithExperts) {
  extend(experts_block(), 1, 1000, 1);
  expect_busy_threads(2.0 * 8 * 3 * 1024 * 384);
}

INSTANTIATE_TEST_SUITE_P(, ManyThreads, testing::Values(8, 16));

}  // namespace
}  // namespace lathe
