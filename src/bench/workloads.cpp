#include "bench/workloads.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

#include "bench/statistics.h"
#include "checkpoints/load.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "core/random.h"
#include "data/examples/packing.h"
#include "generate/generator.h"
#include "graph/flops.h"
#include "graph/passes/adapt.h"
#include "graph/passes/quantize.h"
#include "models/presets.h"
#include "ops/experts/expert_linear.h"
#include "ops/nn/embedding.h"
#include "train/loop.h"

namespace lathe {
namespace {

// Random frozen weights are stored in bf16, as published checkpoints are.
Model model_to_time(const BenchOptions& options) {
  if (!options.model.empty()) return load_model(options.model);
  return Model::from_config(config_of(options.shape), options.shape, DType::bf16);
}

std::vector<TokenId> random_ids(const Model& model, int64_t count, uint64_t key) {
  std::vector<TokenId> ids(count);
  for (int64_t i = 0; i < count; ++i)
    ids[i] = static_cast<TokenId>(random_bits(key, i) % model.architecture.vocabulary());
  return ids;
}

struct StepTime {
  double seconds;
  int64_t tokens;
};

// The first `warm_up` steps do not count towards the median. The ratios compare time per token with it.
Figures summarize(const std::vector<StepTime>& steps, int64_t warm_up, const MemoryPlan& memory) {
  std::vector<double> per_token;
  per_token.reserve(steps.size());
  for (const StepTime& step : steps) per_token.push_back(step.seconds / static_cast<double>(step.tokens));
  const std::vector<double> timed(per_token.begin() + warm_up, per_token.end());
  const double median = quantile(timed, 0.5);
  return {{"first_step_s", steps[0].seconds},
          {"tokens_per_s", 1 / median},
          {"first_step_ratio", per_token[0] / median},
          {"p95_ratio", quantile(timed, 0.95) / median},
          {"planned_gib", static_cast<double>(memory.total()) / 0x1p30}};
}

// A step takes the next `batch` of `lengths`. Each example has one token more, so that every row has a
// target.
Figures measure_training(DeviceContext& device, const Model& model, const BenchOptions& options,
                         const std::vector<int64_t>& lengths, int64_t warm_up) {
  const TrainOptions settings{.batch = options.batch,
                              .max_tokens = options.max_tokens,
                              .recompute = options.recompute,
                              .weight_decay = 0.01};
  const int64_t longest = *std::max_element(lengths.begin(), lengths.end());
  model.check_length(longest, "a sequence");
  TrainPlan plan = plan_training(model.graph(), device, settings, longest, false);
  require_fit(plan, device);
  const MemoryPlan memory = plan.memory;
  const Flops flops = flops_of(plan.program.graph);
  Session session = model.make_session(device, options.seed);
  Trainer trainer(session, std::move(plan), settings);
  const auto batch_for = [&](int64_t step) {
    return StepBatch{options.batch, [&, first = (step - 1) * options.batch](int64_t index) {
                       const int64_t i = first + index;
                       return fully_trained(
                           random_ids(model, lengths[i % lengths.size()] + 1, random_bits(options.seed, i)));
                     }};
  };
  std::vector<StepTime> times;
  double tokens = 0, squared_lengths = 0;
  const auto after_step = [&](const StepReport& report) {
    if (!std::isfinite(report.result.loss)) fail("bench: the loss is not finite at step {}", report.step);
    times.push_back({report.seconds, report.counts.tokens});
    tokens += static_cast<double>(report.counts.tokens);
    squared_lengths += report.counts.squared_lengths;
  };
  run_steps(trainer, {batch_for}, 1, warm_up + options.steps,
            {.learning_rate = [](int64_t) { return 1e-4; }, .after_step = after_step});
  Figures figures = summarize(times, warm_up, memory);
  figures.emplace_back("gflop_per_token",
                       (flops.per_token + flops.per_squared_length * squared_lengths / tokens) / 1e9);
  return figures;
}

// What one run reads of the weights, in the form that the device holds. An embedding reads only a few rows,
// and a token only its own experts.
int64_t weight_bytes_read(const Program& program, const Backend& backend) {
  int64_t bytes = 0;
  for (const Node& node : program.graph.nodes) {
    if (node.is<EmbeddingOp>()) continue;
    const auto* experts = node.op.get_if<ExpertLinearOp>();
    node.each_operand([&](Value value, Access) {
      const ValueInfo& info = program.graph[value];
      if (info.storage != Storage::parameter) return;
      const Parameter& parameter = program.graph.parameters[info.index];
      const int64_t whole = backend.weight_bytes(parameter.rows, parameter.cols, info.form);
      bytes += experts ? whole * experts->top / experts->experts : whole;
    });
  }
  return bytes;
}

// Every prompt is new, so none finds its pages in the cache.
Figures measure_sampling(DeviceContext& device, const BenchOptions& options, int64_t prompt_length,
                         int64_t new_tokens, int64_t counted) {
  Model model = model_to_time(options);
  if (options.quantize) quantize(model.graph(), *options.quantize);
  const int64_t length = prompt_length + new_tokens - 1;
  model.check_length(length, "a sequence");
  DecodePlan plan = plan_decoding(model, device, {options.batch, length, options.max_tokens});
  require_fit(plan, device);
  const MemoryPlan memory = plan.memory;
  const int64_t weight_bytes = weight_bytes_read(plan.program, *device.backend);
  Session session = model.make_session(device, options.seed);
  Generator generator(session, model, std::move(plan));
  const int64_t warm_up = options.untimed.value_or(2);
  std::vector<StepTime> times;
  for (int64_t step = 0; step < warm_up + options.steps; ++step) {
    const Stopwatch clock;
    for (int64_t i = 0; i < options.batch; ++i) {
      generator.submit({.prompt = random_ids(model, prompt_length, random_bits(options.seed, step, i)),
                        .sampling = {.max_new_tokens = new_tokens, .temperature = 0, .ignore_eos = true}});
    }
    generator.run();
    times.push_back({clock.seconds(), options.batch * counted});
  }
  Figures figures = summarize(times, warm_up, memory);
  figures.emplace_back("weight_bytes", weight_bytes);
  return figures;
}

std::vector<int64_t> example_lengths(const BenchOptions& options) {
  std::vector<int64_t> lengths;
  if (options.lengths.empty()) {
    // Log-normal with a mean near 119, like instruction data.
    std::vector<float> normal(2048);
    fill_normal(normal.data(), 0, std::ssize(normal), 0, 0.7f);
    for (const float z : normal)
      lengths.push_back(std::clamp<int64_t>(std::lround(94 * std::exp(z)), 16, 512));
    return lengths;
  }
  std::istringstream file{std::string(without_bom(read_file(options.lengths)))};
  for (int64_t length = 0; file >> std::ws, !file.eof(); lengths.push_back(length)) {
    if (!(file >> length) || length < 1 || length > 1 << 20) {
      fail_input("{}: entry {} is not a length. Give whole numbers above 0, separated by white space.",
                 options.lengths.string(), lengths.size() + 1);
    }
  }
  if (lengths.empty()) fail_input("{}: holds no lengths.", options.lengths.string());
  return lengths;
}

}  // namespace

Figures bench_finetune(DeviceContext& device, const BenchOptions& options) {
  Model model = model_to_time(options);
  apply_method(model, options.method, {}, options.quantize);
  return measure_training(device, model, options, example_lengths(options), options.untimed.value_or(1));
}

Figures bench_pretrain(DeviceContext& device, const BenchOptions& options) {
  Model model = model_to_time(options);
  train_everything(model.graph());
  return measure_training(device, model, options, {options.sequence_length}, options.untimed.value_or(2));
}

Figures bench_generate(DeviceContext& device, const BenchOptions& options) {
  return measure_sampling(device, options, 32, 128, 128);
}

Figures bench_prefill(DeviceContext& device, const BenchOptions& options) {
  return measure_sampling(device, options, options.sequence_length, 1, options.sequence_length);
}

}  // namespace lathe
