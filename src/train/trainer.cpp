#include "train/trainer.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/random.h"
#include "data/examples/packing.h"
#include "ops/experts/route.h"

namespace lathe {
namespace {

struct IndexedExample {
  Example example;
  int64_t index;  // in the step
};

Example weighted_example(const StepBatch& batch, int64_t index) {
  Example example = batch.at(index);
  if (batch.weights.empty()) return example;
  example.weights.resize(example.ids.size(), 1);
  for (float& weight : example.weights) weight *= static_cast<float>(batch.weights[index]);
  return example;
}

std::vector<IndexedExample> share_of_rank(const StepBatch& batch, const Ranks& ranks) {
  std::vector<IndexedExample> share;
  if (!batch.is_uneven) {
    for (int64_t index = ranks.rank(); index < batch.size; index += ranks.size())
      share.push_back({weighted_example(batch, index), index});
    return share;
  }
  // Longest first, each to the rank that has the fewest tokens so far.
  std::vector<Example> examples;
  std::vector<std::pair<int64_t, int64_t>> sorted;  // (minus the length, index)
  for (int64_t index = 0; index < batch.size; ++index)
    sorted.emplace_back(-rows_needed(examples.emplace_back(weighted_example(batch, index))), index);
  std::sort(sorted.begin(), sorted.end());
  std::vector<int64_t> loads(ranks.size());
  for (const auto& [minus_length, index] : sorted) {
    const auto lightest = std::min_element(loads.begin(), loads.end());
    *lightest -= minus_length;
    if (lightest - loads.begin() == ranks.rank()) share.push_back({std::move(examples[index]), index});
  }
  return share;
}

}  // namespace

Trainer::Trainer(Session& session, TrainPlan plan, const TrainOptions& options)
    : ranks_(*session.device().ranks),
      store_(session.store()),
      seed_(options.seed),
      executor_(session.bind(std::move(plan.program))),
      optimizer_(session, options) {
  if (plan.validation) validator_ = session.bind(std::move(*plan.validation));
  refreshes_before_ = store_.refreshes();
}

PackedStep Trainer::pack_step(const StepBatch& batch, int64_t step) const {
  if (batch.size < 1 || (!batch.weights.empty() && std::ssize(batch.weights) != batch.size)) {
    fail(
        "pack_step: step {} has {} examples and {} weights. It needs an example, and a weight for each or "
        "for none.",
        step, batch.size, batch.weights.size());
  }
  const std::vector<IndexedExample> share = share_of_rank(batch, ranks_);
  std::vector<int64_t> lengths;
  double tokens = 0, trained = 0, squares = 0;
  for (const IndexedExample& entry : share) {
    const auto length = static_cast<double>(lengths.emplace_back(rows_needed(entry.example)));
    tokens += length;
    squares += length * length;
    trained += static_cast<double>(trained_tokens(entry.example));
  }
  PackedStep packed;
  const RowCounts& capacity = executor_->program().options.capacity;
  for (const std::vector<int64_t>& members : pack(lengths, capacity.tokens, capacity.sequences)) {
    Batch& micro_batch = packed.batches.emplace_back();
    for (const int64_t member : members)
      micro_batch.add(share[member].example, random_bits(seed_, step, share[member].index));
  }
  const auto batches = static_cast<double>(packed.batches.size());
  for (const std::vector<double>& theirs :
       ranks_.all_gather(std::vector{tokens, trained, squares, batches})) {
    packed.counts.tokens += static_cast<int64_t>(theirs[0]);
    packed.counts.trained_tokens += static_cast<int64_t>(theirs[1]);
    packed.counts.squared_lengths += theirs[2];
    packed.batches.resize(std::max(packed.batches.size(), static_cast<size_t>(theirs[3])));
  }
  return packed;
}

bool Trainer::launch(PackedStep step, double learning_rate, const StopSignal& stop) {
  trained_tokens_ = step.counts.trained_tokens;
  for (Batch& batch : step.batches) {
    if (stop && &batch != &step.batches.front() && stop()) return false;
    // One divisor for the whole step, so the gradient does not depend on how the step was split.
    batch.loss_scale = optimizer_.loss_scale() / static_cast<float>(trained_tokens_);
    executor_->run(batch, &batch == &step.batches.back());
  }
  optimizer_.launch(learning_rate);
  return true;
}

StepResult Trainer::finish() {
  // A refresh that validation brought forward is counted with the step that would have made it.
  const int64_t refreshes = store_.refreshes() - std::exchange(refreshes_before_, store_.refreshes());
  const double loss = ranks_.sum(executor_->take_loss_sum()) / static_cast<double>(trained_tokens_);
  StepResult result{.loss = loss,
                    .weight_refreshes = refreshes,
                    .loss_scale = optimizer_.loss_scale(),
                    .could_lower_scale = optimizer_.can_lower_scale()};
  const std::vector<Node>& nodes = executor_->program().graph.nodes;
  if (std::any_of(nodes.begin(), nodes.end(), [](const Node& node) { return node.is<BalanceLossOp>(); }))
    result.balance_loss =
        ranks_.sum(executor_->take_loss_sum(Loss::balance)) / static_cast<double>(trained_tokens_);
  result.gradient_norm = optimizer_.finish();  // may change the loss scale
  return result;
}

std::optional<double> Trainer::evaluate(std::span<const Example> examples, const StopSignal& stop) {
  if (!validator_) fail("evaluate: the trainer was planned without validation");
  const PackedStep packed = pack_step(batch_of_examples(examples), 0);
  double sum = 0;
  for (const Batch& batch : packed.batches) {
    if (stop && &batch != &packed.batches.front() && stop()) return {};
    validator_->run(batch);
    sum += validator_->take_loss_sum();
  }
  return ranks_.sum(sum) / static_cast<double>(packed.counts.trained_tokens);
}

}  // namespace lathe
