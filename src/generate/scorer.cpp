#include "generate/scorer.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "data/examples/packing.h"
#include "runtime/memory_plan.h"

namespace lathe {
namespace {

Program fitting(Program program, const Backend& backend) {
  require_fit(plan_memory({&program}, backend), backend, "Score shorter sequences, or use a smaller model.");
  return program;
}

}  // namespace

Program compile_for_scoring(const Model& model, const DeviceContext& device, int64_t length) {
  const int64_t tokens = std::max(length, device.backend->full_speed_tokens());
  return compile(model.graph(),
                 {.purpose = Purpose::score,
                  .compute_dtype = device.compute_dtype,
                  .capacity = {tokens, ceil_div(tokens, 16), tokens},
                  .limits = {length}},
                 *device.backend);
}

Scorer::Scorer(Session& session, const Model& model, int64_t length)
    : Scorer(session, fitting(compile_for_scoring(model, session.device(), length), session.backend())) {}

std::vector<std::vector<float>> Scorer::score(std::span<const std::vector<TokenId>> sequences) {
  std::vector<int64_t> lengths;
  for (const std::vector<TokenId>& ids : sequences)
    lengths.push_back(std::max<int64_t>(std::ssize(ids) - 1, 0));
  const RowCounts& capacity = executor_->program().options.capacity;
  std::vector<std::vector<float>> log_probs(sequences.size());
  for (const std::vector<int64_t>& group : pack(lengths, capacity.tokens, capacity.sequences)) {
    Batch batch;
    for (const int64_t index : group) {
      if (lengths[index] > 0) batch.add(fully_trained(sequences[index]), 0);
    }
    executor_->run(batch);
    const std::vector<float> losses = executor_->read_output();
    if (std::any_of(losses.begin(), losses.end(), [](float value) { return std::isnan(value); })) {
      fail("the model gave logits that are not numbers. Check its weights, or try --dtype f32.");
    }
    auto loss = losses.begin();
    for (const int64_t index : group) {
      for (int64_t i = 0; i < lengths[index]; ++i) log_probs[index].push_back(-*loss++);
    }
  }
  return log_probs;
}

void Scorer::score_in_chunks(std::span<const std::vector<TokenId>> sequences, int64_t chunk_tokens,
                             const OnChunk& on_chunk) {
  for (size_t first = 0, end = 0; first < sequences.size(); first = end) {
    for (int64_t tokens = 0; end < sequences.size() && tokens < chunk_tokens; ++end)
      tokens += std::ssize(sequences[end]);
    on_chunk(first, score(sequences.subspan(first, end - first)));
  }
}

}  // namespace lathe
