#include "train/step_packing.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/random.h"
#include "data/examples/packing.h"
#include "runtime/micro_batches.h"

namespace lathe {
namespace {

Example weighted_example(const StepBatch& batch, int64_t index) {
  Example example = batch.at(index);
  if (batch.weights.empty()) return example;
  example.weights.resize(example.ids.size(), 1);
  for (float& weight : example.weights) weight *= static_cast<float>(batch.weights[index]);
  return example;
}

// With their indices only.
std::vector<ExampleGroup> groups_of(const StepBatch& batch) {
  std::vector<ExampleGroup> groups;
  for (int64_t index = 0; index < batch.size; ++index) {
    if (index == 0 || batch.groups.empty() || batch.groups[index] != batch.groups[index - 1])
      groups.emplace_back();
    groups.back().indices.push_back(index);
  }
  return groups;
}

std::vector<ExampleGroup> share_of_rank(const StepBatch& batch, bool shares_prompts, const Ranks& ranks) {
  std::vector<ExampleGroup> groups = groups_of(batch), share;
  const auto read = [&](ExampleGroup& group) -> ExampleGroup& {
    for (const int64_t index : group.indices) group.examples.push_back(weighted_example(batch, index));
    return group;
  };
  if (!batch.is_uneven) {
    for (size_t i = ranks.rank(); i < groups.size(); i += ranks.size())
      share.push_back(std::move(read(groups[i])));
    return share;
  }
  // Longest first, each to the rank that has the fewest tokens so far.
  std::vector<std::pair<int64_t, size_t>> sorted;  // (minus the length, index)
  sorted.reserve(groups.size());
  for (size_t i = 0; i < groups.size(); ++i)
    sorted.emplace_back(-rows_needed(read(groups[i]).examples, shares_prompts), i);
  std::sort(sorted.begin(), sorted.end());
  std::vector<int64_t> loads(ranks.size());
  for (const auto& [minus_length, i] : sorted) {
    const auto lightest = std::min_element(loads.begin(), loads.end());
    *lightest -= minus_length;
    if (lightest - loads.begin() == ranks.rank()) share.push_back(std::move(groups[i]));
  }
  return share;
}

}  // namespace

PackedStep pack_step(const StepBatch& batch, const CompileOptions& options, Ranks& ranks, uint64_t seed,
                     int64_t step) {
  const auto fits = [&](const auto& list) { return list.empty() || std::ssize(list) == batch.size; };
  if (batch.size < (batch.objective ? 0 : 1) || !fits(batch.weights) || !fits(batch.groups)) {
    fail(
        "pack_step: step {} has {} examples, {} weights and {} group numbers. It needs an example, and the "
        "others "
        "for each or for none.",
        step, batch.size, batch.weights.size(), batch.groups.size());
  }
  std::vector<ExampleGroup> share = share_of_rank(batch, options.shares_prompts, ranks);
  for (ExampleGroup& group : share) {
    for (const int64_t index : group.indices) group.keys.push_back(random_bits(seed, step, index));
  }
  PackedStep packed{.batches = pack_groups(share, options, batch.keeps_groups_whole),
                    .objective = batch.objective,
                    .passes = batch.passes};
  double tokens = 0, trained = 0, squares = 0;
  for (const Batch& micro_batch : packed.batches) {
    tokens += static_cast<double>(micro_batch.ids.size());
    trained += static_cast<double>(micro_batch.targets.size());
    // Over the positions from a to b, these add up to b * b - a * a.
    for (const int32_t position : micro_batch.positions) squares += 2.0 * position + 1;
  }
  const auto batches = static_cast<double>(std::max<size_t>(packed.batches.size(), 1));
  for (const std::vector<double>& theirs : ranks.all_gather(std::vector{tokens, trained, squares, batches})) {
    packed.counts.tokens += static_cast<int64_t>(theirs[0]);
    packed.counts.trained_tokens += static_cast<int64_t>(theirs[1]);
    packed.counts.squared_lengths += theirs[2];
    packed.batches.resize(std::max(packed.batches.size(), static_cast<size_t>(theirs[3])));
  }
  packed.divisor = batch.divisor.value_or(static_cast<double>(packed.counts.trained_tokens));
  if (packed.counts.trained_tokens == 0 && batch.objective) packed.divisor = 1;
  return packed;
}

}  // namespace lathe
