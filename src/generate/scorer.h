#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "models/model.h"
#include "runtime/session.h"

namespace lathe {

Program compile_for_scoring(const Model& model, const DeviceContext& device, int64_t length);

// Log-probabilities of given tokens.
class Scorer {
 public:
  // Gets the log-probabilities of consecutive sequences, the first of which has index `first`.
  using OnChunk = std::function<void(size_t first, std::vector<std::vector<float>> log_probs)>;

  // For sequences of up to `length` tokens. Throws InputError, before allocating, if that does not fit.
  Scorer(Session& session, const Model& model, int64_t length);
  // With what compile_for_scoring() gave, for a caller that has checked that it fits.
  Scorer(Session& session, Program program) : executor_(session.bind(std::move(program))) {}

  // For each sequence, one value for each token after the first.
  std::vector<std::vector<float>> score(std::span<const std::vector<TokenId>> sequences);
  // The same, in order and about `chunk_tokens` at a time. Larger chunks pack better, and smaller ones report
  // sooner.
  void score_in_chunks(std::span<const std::vector<TokenId>> sequences, int64_t chunk_tokens,
                       const OnChunk& on_chunk);

 private:
  std::shared_ptr<Executor> executor_;
};

}  // namespace lathe
