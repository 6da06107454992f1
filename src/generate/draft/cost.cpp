#include "generate/draft/cost.h"

#include <algorithm>

namespace lathe {
namespace {

// The roofline estimate counts as this many timed draft tokens.
constexpr double kPriorDraftTokens = 8;
// Of the sums, in each step. An estimate that stopped all drafts thus returns to the prior and is tried
// again.
constexpr double kKeptCost = 0.97;
// Keeps drafts whose gain is within the noise from being tried.
constexpr double kCostMargin = 0.03;

}  // namespace

DraftCost DraftCostModel::at(int64_t sequences) const {
  const auto found = by_sequences_.find(sequences);
  const Times times = found == by_sequences_.end() ? Times{} : found->second;
  const double prior = static_cast<double>(sequences) / (static_cast<double>(sequences) + balance_rows_);
  return {
      (times.draft_cost + prior * kPriorDraftTokens) / (times.draft_tokens + kPriorDraftTokens) + kCostMargin,
      times.step_seconds};
}

// A step may have been interrupted, so a long time counts for less than a short one.
void DraftCostModel::observe(int64_t sequences, int64_t draft_tokens, double seconds) {
  Times& times = by_sequences_[sequences];
  double& step = times.step_seconds;
  times.draft_cost *= kKeptCost;
  times.draft_tokens *= kKeptCost;
  if (draft_tokens == 0) {
    step = step == 0 ? seconds : step + (seconds < step ? 0.5 : 0.2) * (std::min(seconds, 1.5 * step) - step);
  } else if (step > 0) {
    const auto tokens = static_cast<double>(draft_tokens);
    times.draft_cost += std::clamp((seconds / step - 1) * static_cast<double>(sequences), 0.0, 1.5 * tokens);
    times.draft_tokens += tokens;
  }
}

}  // namespace lathe
