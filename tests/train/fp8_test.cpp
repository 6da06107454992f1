// FP8 copies follow their weights, and nothing else moves them.
#include "ops/fp8.h"

#include <map>

#include "adapters/adapter.h"
#include "data/examples/packing.h"
#include "support/models.h"
#include "support/ranks.h"
#include "train/loop.h"

namespace lathe {
namespace {

constexpr int64_t kLength = 12, kBlockMatrices = 8;

Model fp8_model(bool adapted, int64_t feed_forward = 48) {
  Model model = tiny_model(
      "llama", fmt::format(R"({{"hidden_size": 32, "intermediate_size": {}, "head_dim": 8}})", feed_forward));
  adapted ? add_adapter(model, {.rank = 2}) : train_everything(model.graph());
  return model;
}

std::vector<Example> eight_examples(uint64_t key) {
  std::vector<Example> examples(8);
  for (int i = 0; i < 8; ++i) examples[i] = fully_trained(random_ids(kLength + 1, random_bits(key, i)));
  return examples;
}

using Weights = std::map<std::string, std::vector<float>>;

Weights random_weights(const Model& model, uint64_t key, float init_std) {
  Weights weights;
  for (const Parameter& parameter : model.graph().parameters) {
    std::vector<float>& values = weights[parameter.name()] = std::vector<float>(parameter.size());
    fill_normal(values.data(), 0, parameter.size(), random_bits(key, hash_text(parameter.name())), init_std);
  }
  return weights;
}

// Moves LoRA's update into the base weights.
Weights merged(const Graph& graph, Weights weights) {
  for (const Node& node : graph.nodes) {
    if (!node.is<LinearOp>() || !node.get<LinearOp>().lora_a) continue;
    const auto matrix = [&](Value value) {
      const Parameter& parameter = graph.parameters[graph[value].index];
      return Tensor::dense(weights[parameter.name()].data(), parameter.rows, parameter.cols);
    };
    const auto t = node.get<LinearOp>();
    const Tensor w = matrix(t.weight), a = matrix(t.lora_a), b = matrix(t.lora_b);
    const Lora& lora = node.op.as<LinearOp>().lora;
    for (int64_t r = 0; r < a.rows; ++r) {
      const LoraSlice& slice = lora.slices[r / lora.rank];
      for (int64_t out = 0; out < slice.width; ++out) {
        const float factor = slice.scale * std::exchange(b.row(r % lora.rank)[slice.b_column + out], 0);
        for (int64_t in = 0; in < w.cols; ++in) w.row(slice.column + out)[in] += factor * a.row(r)[in];
      }
    }
  }
  return weights;
}

ParameterSource source_of(const Weights& weights) {
  return [weights](const Parameter& parameter, void* to) {
    convert(to, parameter.source_type(), weights.at(parameter.name()).data(), DType::f32, parameter.size());
  };
}

struct Fp8Run {
  Session session;
  Trainer trainer;

  Fp8Run(DeviceContext& device, const Model& model, const Weights& weights, const TrainOptions& options)
      : session(device, model.graph().parameters, source_of(weights), options.zero.value_or(0)),
        trainer(session, plan_training(model.graph(), device, options, kLength, true), options) {}

  StepResult step(uint64_t key) {
    return run_one_step(trainer, batch_of_examples(eight_examples(key)), 1, 0.03);
  }

  Weights weights() const {
    const ParameterStore& store = session.store();
    Weights all;
    for (int32_t i = 0; i < std::ssize(store.parameters()); ++i)
      all[store.parameters()[i].name()] = store.read(i);
    return all;
  }
};

DeviceOptions in_fp8(std::shared_ptr<Ranks> ranks = nullptr) {
  return {.device = "cpu", .compute_dtype = DType::e4m3, .threads = 1, .ranks = std::move(ranks)};
}

TEST(Fp8, EachTrainedWeightIsCastOnceAStepAndAFrozenOneOnceARun) {
  DeviceContext device(in_fp8());
  for (const bool adapted : {false, true}) {
    const Model model = fp8_model(adapted);
    for (const int64_t micro_batches : {1, 8}) {
      std::vector<std::vector<double>> losses;
      for (const Recompute recompute :
           {Recompute::none, Recompute::cheap, Recompute::mlp, Recompute::blocks}) {
        Fp8Run run(device, model, random_weights(model, 1, 0.2f),
                   {.max_tokens = 8 * kLength / micro_batches, .recompute = recompute});
        ASSERT_EQ(std::ssize(run.trainer.pack_step(batch_of_examples(eight_examples(0)), 1).batches),
                  micro_batches);
        losses.push_back({run.step(0).loss});
        for (int step = 1; step < 5; ++step) {
          if (recompute == Recompute::cheap) run.trainer.evaluate(eight_examples(9));
          const StepResult result = run.step(step);
          // The head is packed in bf16 for each direction.
          EXPECT_EQ(result.weight_refreshes, adapted ? 0 : kBlockMatrices + 2);
          losses.back().push_back(result.loss);
        }
      }
      EXPECT_THAT(losses, testing::Each(losses[0]));
    }
  }
}

TEST(Fp8, AFrozenWeightOfABlockHasNoOtherCopy) {
  const DeviceContext device(in_fp8());
  const TrainPlan plan = plan_training(fp8_model(true).graph(), device, {}, kLength, true);
  for (const Program& program : {plan.program, *plan.validation}) {
    std::vector<Form> forms;
    for (const ParameterForm& copy : copies_read_by(program)) {
      if (program.graph.parameters[copy.parameter].name().ends_with("_proj.weight"))
        forms.push_back(copy.form);
    }
    EXPECT_TRUE(forms == std::vector(kBlockMatrices, kFp8Weight));
  }
}

TEST(Fp8, OtherWidthsStayInBf16AndTheLogSaysSoOnce) {
  const DeviceContext device(in_fp8());
  testing::internal::CaptureStderr();
  const TrainPlan plan = plan_training(fp8_model(false, 40).graph(), device, {}, kLength, true);
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "model.layers.0.mlp.down_proj and 1 more stay in bf16, because FP8 needs widths that are "
            "multiples of 16.\n");
  for (const Node& node : plan.program.graph.nodes) {
    if (node.name.ends_with("_proj")) {
      EXPECT_EQ(node.is<LinearOp>() || node.is<LinearBackwardOp>(), node.name.ends_with("down_proj"))
          << node.name;
    }
  }
}

// A store that has just been made has nothing cached, so it stands for a run with caching off.
void interleave(DeviceContext& device, const Model& model, const TrainOptions& options, uint64_t seed) {
  Weights weights = random_weights(model, seed, 0.2f);
  Fp8Run run(device, model, weights, options);
  for (uint64_t round = 0; round < 12; ++round) {
    const uint64_t key = random_bits(seed, round);
    SCOPED_TRACE(testing::Message() << "seed " << seed << ", round " << round);
    if (key % 6 < 2) {
      weights =
          key % 6 == 0 ? merged(model.graph(), weights) : random_weights(model, key, key & 64 ? 0.02f : 2);
      run.session.store().load(source_of(weights));
      continue;
    }
    Fp8Run uncached(device, model, weights, options);
    if (key % 6 == 2) {
      EXPECT_EQ(run.trainer.evaluate(eight_examples(key)), uncached.trainer.evaluate(eight_examples(key)));
      continue;
    }
    const StepResult actual = run.step(key), expected = uncached.step(key);
    EXPECT_EQ(actual.loss, expected.loss);
    EXPECT_EQ(actual.gradient_norm, expected.gradient_norm);
    weights = run.weights();
  }
}

TEST(Fp8, StepsLoadsMergesAndGathersInAnyOrderEqualARunWithoutCaching) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const Model model = fp8_model(seed % 2);
    const auto layout = static_cast<int64_t>(seed % 5);  // one rank, or a stage on several
    const TrainOptions options{.max_tokens = 2 * kLength,
                               .recompute = static_cast<Recompute>(seed % 3),
                               .zero = std::max<int64_t>(layout - 1, 0)};
    on_ranks(layout == 0 ? 1 : 2 + static_cast<int>(seed / 15), [&](const std::shared_ptr<Ranks>& ranks) {
      DeviceContext device(in_fp8(ranks));
      interleave(device, model, options, seed);
    });
  }
}

// The ranks cast the weights that they gather, whatever the communication dtype.
TEST(Fp8, EveryZeroStageGivesTheFirstStepOfOneRank) {
  const Model model = fp8_model(false);
  const auto first_step = [&](const std::shared_ptr<Ranks>& ranks, int64_t stage) {
    DeviceContext device(in_fp8(ranks));
    return Fp8Run(device, model, random_weights(model, 1, 0.2f), {.max_tokens = kLength, .zero = stage})
        .step(0);
  };
  const StepResult alone = first_step(nullptr, 0);
  for (const int64_t stage : {0, 1, 2, 3}) {
    on_ranks(2, [&](const std::shared_ptr<Ranks>& ranks) {
      const StepResult result = first_step(ranks, stage);
      EXPECT_NEAR(result.loss, alone.loss, 1e-5);
      EXPECT_NEAR(result.gradient_norm, alone.gradient_norm, 1e-5);
    });
  }
}

}  // namespace
}  // namespace lathe
