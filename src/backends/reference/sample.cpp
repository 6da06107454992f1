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

void remove_below(Row& logits, double least) {
  for (double& logit : logits) logit = logit < least ? -HUGE_VAL : logit;
}

Row filtered(Row logits, const SamplingParams& draw) {
  Row sorted = logits;
  std::sort(sorted.rbegin(), sorted.rend());
  if (draw.top_k > 0 && draw.top_k < std::ssize(sorted)) {
    remove_below(logits, sorted[draw.top_k - 1]);
    remove_below(sorted, sorted[draw.top_k - 1]);
  }
  const Row log_probs = log_softmax(sorted, draw.temperature);
  size_t last = 0;
  for (double mass = std::exp(log_probs[0]); mass < draw.top_p && last + 1 < sorted.size();)
    mass += std::exp(log_probs[++last]);
  if (draw.top_p < 1) remove_below(logits, sorted[last]);
  remove_below(logits, sorted[0] + draw.temperature * std::log(double{draw.min_p}));
  return logits;
}

}  // namespace

void run(const SampleOp&, const Args<SampleOp>& t) {
  Matrix log_probs(t.draws.rows, 3);
  for (int64_t i = 0; i < t.draws.rows; ++i) {
    SamplingParams draw;
    std::memcpy(static_cast<void*>(&draw), t.draws.address(i, 0), sizeof draw);
    const Row raw(t.logits.row(draw.row), t.logits.row(draw.row) + t.logits.cols);
    Row logits = raw;
    for (int64_t k = draw.seen_begin; k < draw.seen_end; ++k) {
      const int32_t* pair = t.seen.row<int32_t>(k);
      logits[pair[0]] = draw.penalised(static_cast<float>(raw[pair[0]]), pair[1]);
    }
    int64_t token = std::max_element(logits.begin(), logits.end()) - logits.begin();
    if (draw.temperature > 0) {
      const Row drawn = log_softmax(filtered(logits, draw), draw.temperature);
      double mass = 0;
      for (int64_t j = 0; j < t.logits.cols && mass <= draw.uniform; ++j) {
        if (drawn[j] > -HUGE_VAL) mass += std::exp(drawn[token = j]);
      }
      log_probs(i, 1) = log_softmax(raw, draw.temperature)[token];
      log_probs(i, 2) = drawn[token];
    }
    log_probs(i, 0) = log_softmax(raw, 1)[token];
    *t.tokens.row<int32_t>(i) = static_cast<int32_t>(token);
  }
  log_probs.store(t.log_probs);
}

}  // namespace lathe::reference
