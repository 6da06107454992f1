#include "check/trials.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/json.h"
#include "core/random.h"
#include "data/examples/packing.h"
#include "generate/generator.h"
#include "models/presets.h"
#include "ops/nn/attention.h"
#include "quant/fp8.h"
#include "train/loop.h"

namespace lathe {
namespace {

using Results = std::vector<std::vector<float>>;

// An odd vocabulary, as GPT-2's is. Heads of 64 are the narrowest that every attention kernel takes.
constexpr int64_t kVocabulary = 251, kLongest = 150;

Model tiny_model(const Trial& trial) {
  const Shape shape{.layers = 2,
                    .hidden = 64,
                    .heads = 2,
                    .kv_heads = 1,
                    .ffn = 128,
                    .vocabulary = kVocabulary,
                    .head_width = 64};
  Model model = Model::from_config(config_of(shape), "the tiny model");
  if (trial.method != Method::full || trial.task == Trial::Task::train)
    apply_method(model, trial.method, {}, trial.quantize);
  return model;
}

// Nothing starts at zero or one, where a fault could hide.
void fill_randomly(const Parameter& parameter, void* to) {
  auto* values = static_cast<float*>(to);
  fill_normal(values, 0, parameter.size(), hash_text(parameter.name()), 0.1f);
  if (parameter.role != Parameter::Role::vector) return;
  for (int64_t i = 0; i < parameter.size(); ++i) values[i] += 1;
}

std::vector<TokenId> random_tokens(int64_t count, uint64_t key) {
  std::vector<TokenId> ids(count);
  for (int64_t i = 0; i < count; ++i) ids[i] = static_cast<TokenId>(random_bits(key, i) % kVocabulary);
  return ids;
}

// The losses and gradients of one packed batch, and then the mean loss before and after an optimizer step.
Results train_briefly(const Model& model, DeviceContext& device) {
  // The first is long enough for attention to have a tile that the causal mask does not cut.
  std::vector<Example> examples;
  Batch batch;
  for (const int64_t length : {kLongest, int64_t{1}, int64_t{9}})
    batch.add(examples.emplace_back(fully_trained(random_tokens(length + 1, length))), 0);
  const TrainOptions options{
      .batch = std::ssize(examples), .max_tokens = 192, .loss_scaling = {.fixed = 256}};
  TrainPlan plan = plan_training(model.graph(), device, options, kLongest, false);
  Session session(device, model.graph().parameters, fill_randomly);
  const std::shared_ptr<Executor> executor = session.bind(plan.program);
  executor->run(batch);
  Results results{executor->read_output()};
  for (int32_t i = 0; i < std::ssize(model.graph().parameters); ++i) {
    if (model.graph().parameters[i].trained) results.push_back(session.store().read_gradient(i));
  }
  const Tensor gradients = session.store().gradients();
  device.backend->zero(gradients.data, gradients.size() * size_of(gradients.dtype));

  Trainer trainer(session, std::move(plan), options);
  std::vector<float>& losses = results.emplace_back();
  for (int64_t step = 1; step <= 2; ++step) {
    const StepBatch short_ones = batch_of_examples(std::span(examples).subspan(1));
    losses.push_back(static_cast<float>(run_one_step(trainer, short_ones, step, 1e-3).loss));
  }
  return results;
}

struct Sampled {
  std::vector<TokenId> tokens;  // the prompt and the sample
  std::vector<float> log_probs;
  bool is_greedy = false;
};

// The samples end at different times, so that decoding steps have from one row to many. One crosses into a
// new page of the KV cache.
std::vector<Sampled> sample_briefly(const Model& model, DeviceContext& device) {
  constexpr int64_t kPrompts = 10;
  Session session(device, model.graph().parameters, fill_randomly);
  Generator generator(session, model,
                      plan_decoding(model, device, {.sequences = kPrompts, .length = kLongest}));
  std::vector<Sampled> samples(kPrompts);
  for (int64_t i = 0; i < kPrompts; ++i) {
    Sampled& sampled = samples[i] = {random_tokens(i == 0 ? kPageTokens - 4 : i, i), {}, i % 2 == 0};
    generator.submit(
        {.prompt = sampled.tokens,
         .index = i,
         .sampling = {.max_new_tokens = kPrompts + 2 - i, .temperature = sampled.is_greedy ? 0 : 1},
         .on_token = [&sampled](const Sample& sample, std::string_view) {
           sampled.tokens.push_back(sample.ids.back());
           sampled.log_probs = sample.log_probs;
         }});
  }
  generator.run();
  return samples;
}

// What `reference` gives the sampled tokens. For a greedy sample it is the largest log-probability at each
// position, so that a wrong choice shows too.
Results expected_log_probs(const Model& model, DeviceContext& reference,
                           const std::vector<Sampled>& samples) {
  Session session(reference, model.graph().parameters, fill_randomly);
  // A plan has a row of logits for each of its sequences.
  Decoder decoder(session,
                  plan_decoding(model, reference, {.sequences = 16, .length = kLongest, .tokens = kLongest}));
  Results results;
  for (const Sampled& sampled : samples) {
    const int64_t count = std::ssize(sampled.log_probs), inputs = std::ssize(sampled.tokens) - 1;
    KvCache::Sequence sequence(decoder.cache());
    if (!sequence.reserve(inputs)) fail("check: the reference has no room for {} tokens", inputs);
    const Extension extension{&sequence, std::span(sampled.tokens).first(inputs), count};
    const Tensor logits = decoder.extend(std::span(&extension, 1));
    std::vector<float>& expected = results.emplace_back();
    for (int64_t i = 0; i < count; ++i) {
      const std::span<const float> row(logits.row(i), kVocabulary);
      const float largest = *std::max_element(row.begin(), row.end());
      double sum = 0;
      for (const float logit : row) sum += std::exp(double{logit} - largest);
      const float chosen = sampled.is_greedy ? largest : row[sampled.tokens[inputs - count + 1 + i]];
      expected.push_back(chosen - largest - static_cast<float>(std::log(sum)));
    }
  }
  return results;
}

double largest_error(const Results& actual, const Results& expected) {
  double largest = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    double errors = 0, squares = 0;
    for (size_t j = 0; j < expected[i].size(); ++j) {
      errors += std::pow(double{actual.at(i).at(j)} - expected[i][j], 2);
      squares += std::pow(expected[i][j], 2);
    }
    if (std::isnan(errors)) return NAN;
    largest = std::max(largest, std::sqrt(errors / squares));
  }
  return largest;
}

}  // namespace

std::string Trial::name() const {
  return fmt::format("{}{}{} in {}", task == Task::train ? "train" : "sample",
                     method == Method::full ? "" : " with " + name_of(method),
                     quantize ? fmt::format(" on {} weights", name_of(*quantize)) : "",
                     name_of(compute_dtype));
}

// A logit passes through up to 64 ops, each of which rounds or sums a few hundred terms, and their errors add
// like a random walk. A gradient has that error from the forward pass, and as much again from the backward
// pass.
double Trial::tolerance() const {
  // Both sides cast alike, but a difference in the last bit of bf16 can move a gradient to the next E5M2
  // value, and their steps are up to a quarter of the value.
  if (is_fp8(compute_dtype)) return 0.375;
  // A CPU rounds the inputs of a quantized matmul to int8, by up to 2^-8 of their block's largest value. That
  // is about three times a typical value.
  const double one_op = quantize                       ? 3 * 0x1p-8
                        : compute_dtype == DType::bf16 ? 0x1p-8
                        : compute_dtype == DType::f16  ? 0x1p-11
                                                       : 16 * 0x1p-23;
  return (task == Task::train ? 16 : 8) * one_op;
}

std::vector<Trial> trials_in(DType compute_dtype, bool quantized) {
  using Task = Trial::Task;
  std::vector<Trial> trials;
  for (const Task task : {Task::train, Task::sample}) {
    if (task == Task::sample && is_fp8(compute_dtype)) continue;  // it would run in bf16
    for (const Method method : {Method::full, Method::lora}) trials.push_back({task, compute_dtype, method});
    if (!quantized) continue;
    for (const Quantization type : {Quantization::int8, Quantization::int4})
      trials.push_back({task, compute_dtype, Method::lora, type});
  }
  return trials;
}

double relative_error(const Trial& trial, DeviceContext& device) {
  const Model model = tiny_model(trial);
  DeviceContext reference({.device = "reference", .compute_dtype = trial.compute_dtype, .threads = 1});
  if (trial.task == Trial::Task::train) {
    const Results actual = train_briefly(model, device);
    return largest_error(actual, train_briefly(model, reference));
  }
  const std::vector<Sampled> samples = sample_briefly(model, device);
  Results actual;
  for (const Sampled& sampled : samples) actual.push_back(sampled.log_probs);
  return largest_error(actual, expected_log_probs(model, reference, samples));
}

}  // namespace lathe
