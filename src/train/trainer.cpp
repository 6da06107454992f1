#include "train/trainer.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "core/random.h"
#include "data/examples/packing.h"

namespace lathe {

Trainer::Trainer(DeviceContext& device, ParameterStore& store, TrainPlan plan, const TrainOptions& options)
    : ranks_(*device.ranks),
      store_(store),
      seed_(options.seed),
      executor_(std::move(plan.program), store, device.trace.get()),
      optimizer_(device, store, options) {
  if (plan.validation) validator_.emplace(std::move(*plan.validation), store, device.trace.get());
  refreshes_before_ = store.refreshes();
}

PackedStep Trainer::pack_step(std::span<const Example> examples, int64_t step) const {
  // Longest first, each to the rank that has least so far.
  std::vector<std::pair<int64_t, int64_t>> order;  // (minus the length, place)
  for (int64_t place = 0; place < std::ssize(examples); ++place)
    order.emplace_back(-rows_needed(examples[place]), place);
  std::sort(order.begin(), order.end());
  std::vector<int64_t> loads(ranks_.size());
  std::vector<Placed> share;
  for (const auto& [minus_length, place] : order) {
    const auto lightest = std::min_element(loads.begin(), loads.end());
    *lightest -= minus_length;
    if (lightest - loads.begin() == ranks_.rank()) share.push_back({&examples[place], place});
  }
  return pack_share(share, step);
}

PackedStep Trainer::pack_step(int64_t count, const std::function<Example(int64_t)>& fetch,
                              int64_t step) const {
  std::deque<Example> examples;
  std::vector<Placed> share;
  for (int64_t place = ranks_.rank(); place < count; place += ranks_.size())
    share.push_back({&examples.emplace_back(fetch(place)), place});
  return pack_share(share, step);
}

PackedStep Trainer::pack_share(const std::vector<Placed>& share, int64_t step) const {
  PackedStep packed;
  std::vector<int64_t> lengths;
  double tokens = 0, trained = 0, squares = 0;
  for (const Placed& placed : share) {
    const auto length = static_cast<double>(lengths.emplace_back(rows_needed(*placed.example)));
    tokens += length;
    squares += length * length;
    trained += static_cast<double>(trained_tokens(*placed.example));
  }
  const RowCounts& capacity = executor_.program().options.capacity;
  for (const std::vector<int64_t>& group : pack(lengths, capacity.tokens, capacity.sequences)) {
    Batch& batch = packed.batches.emplace_back();
    for (const int64_t index : group)
      batch.add(*share[index].example, random_bits(seed_, step, share[index].place));
  }
  const auto batches = static_cast<double>(packed.batches.size());
  for (const std::vector<double>& theirs :
       ranks_.all_gather(std::vector{tokens, trained, squares, batches})) {
    packed.tokens += static_cast<int64_t>(theirs[0]);
    packed.trained_tokens += static_cast<int64_t>(theirs[1]);
    packed.squared_lengths += theirs[2];
    packed.batches.resize(std::max(packed.batches.size(), static_cast<size_t>(theirs[3])));
  }
  return packed;
}

bool Trainer::launch(PackedStep step, double learning_rate, const StopSignal& stop) {
  trained_tokens_ = step.trained_tokens;
  for (Batch& batch : step.batches) {
    if (stop && &batch != &step.batches.front() && stop()) return false;
    // One divisor for the whole step, so the gradient does not depend on how the step was split.
    batch.loss_scale *= optimizer_.loss_scale() / static_cast<float>(trained_tokens_);
    executor_.run(batch, &batch == &step.batches.back());
  }
  optimizer_.launch(learning_rate);
  return true;
}

StepResult Trainer::finish() {
  // A refresh that validation brought forward is counted with the step that would have made it.
  const int64_t refreshes = store_.refreshes() - std::exchange(refreshes_before_, store_.refreshes());
  const double loss = ranks_.sum(executor_.take_loss_sum()) / static_cast<double>(trained_tokens_);
  return {loss, optimizer_.finish(), refreshes};
}

std::optional<double> Trainer::evaluate(std::span<const Example> examples, const StopSignal& stop) {
  const PackedStep packed = pack_step(examples, 0);
  double sum = 0;
  for (const Batch& batch : packed.batches) {
    if (stop && &batch != &packed.batches.front() && stop()) return {};
    validator_.value().run(batch);
    sum += validator_->take_loss_sum();
  }
  return ranks_.sum(sum) / static_cast<double>(packed.trained_tokens);
}

}  // namespace lathe
