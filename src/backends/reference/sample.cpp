#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {
namespace {

using Row = std::vector<double>;

Row log_softmax(Row logits, double temperature) {
  const double largest = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (double& logit : logits) sum += std::exp(logit = (logit - largest) / temperature);
  for (double& logit : logits) logit -= std::log(sum);
  return logits;
}

void remove_below(Row& logits, double threshold) {
  for (double& logit : logits) logit = logit < threshold ? -HUGE_VAL : logit;
}

Row filtered(Row logits, const SamplingParams& params) {
  Row sorted = logits;
  std::sort(sorted.rbegin(), sorted.rend());
  if (params.top_k > 0 && params.top_k < std::ssize(sorted)) {
    remove_below(logits, sorted[params.top_k - 1]);
    remove_below(sorted, sorted[params.top_k - 1]);
  }
  const Row log_probs = log_softmax(sorted, params.temperature);
  size_t last = 0;
  for (double mass = std::exp(log_probs[0]); mass < params.top_p && last + 1 < sorted.size();)
    mass += std::exp(log_probs[++last]);
  if (params.top_p < 1) remove_below(logits, sorted[last]);
  remove_below(logits, sorted[0] + params.temperature * std::log(double{params.min_p}));
  return logits;
}

}  // namespace

void run(const SampleOp&, const Args<SampleOp>& t) {
  Matrix log_probs(t.params.rows, 3);
  for (int64_t i = 0; i < t.params.rows; ++i) {
    SamplingParams params;
    std::memcpy(static_cast<void*>(&params), t.params.address(i, 0), sizeof params);
    const Row raw(t.logits.row(params.row), t.logits.row(params.row) + t.logits.cols);
    Row logits = raw;
    for (int64_t k = params.seen_begin; k < params.seen_end; ++k) {
      SeenToken seen;
      std::memcpy(static_cast<void*>(&seen), t.seen.address(k, 0), sizeof seen);
      logits[seen.token] = params.adjusted(static_cast<float>(raw[seen.token]), seen);
    }
    for (int64_t j = 0; j < t.logits.cols && params.mask >= 0; ++j) {
      if ((t.masks.row<uint32_t>(params.mask)[j / 32] >> (j % 32) & 1) == 0) logits[j] = -HUGE_VAL;
    }
    int64_t token = std::max_element(logits.begin(), logits.end()) - logits.begin();
    if (params.temperature > 0) {
      const Row sampled = log_softmax(filtered(logits, params), params.temperature);
      double mass = 0;
      for (int64_t j = 0; j < t.logits.cols && mass <= params.uniform; ++j) {
        if (sampled[j] > -HUGE_VAL) mass += std::exp(sampled[token = j]);
      }
      log_probs(i, 1) = log_softmax(raw, params.temperature)[token];
      log_probs(i, 2) = sampled[token];
    }
    log_probs(i, 0) = log_softmax(raw, 1)[token];
    *t.tokens.row<int32_t>(i) = static_cast<int32_t>(token);
  }
  log_probs.store(t.log_probs);
}

}  // namespace lathe::reference
