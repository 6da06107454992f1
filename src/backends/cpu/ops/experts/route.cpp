#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {
namespace {

// A token takes about a microsecond.
constexpr int64_t kRoutedTokensPerTask = 32;

// An insertion sort that keeps the `top` largest.
void choose_experts(const float* logits, int64_t experts, int64_t top, int32_t* choices) {
  for (int32_t e = 0; e < experts; ++e) {
    int64_t place = std::min<int64_t>(e, top);
    for (; place > 0 && logits[e] > logits[choices[place - 1]]; --place) {
      if (place < top) choices[place] = choices[place - 1];
    }
    if (place < top) choices[place] = e;
  }
}

// A counting sort. It fills each expert's rows from the end, which leaves its bound at the start.
void sort_by_expert(const Tensor& choices, const Routes<Tensor>& routes) {
  const int32_t* experts = choices.row<int32_t>(0);
  int32_t *bounds = routes.bounds.row<int32_t>(0), *rows = routes.rows.row<int32_t>(0),
          *slots = routes.slots.row<int32_t>(0);
  std::fill_n(bounds, routes.bounds.rows, 0);
  for (int64_t slot = 0; slot < choices.size(); ++slot) ++bounds[experts[slot]];
  std::partial_sum(bounds, bounds + routes.bounds.rows, bounds);
  for (auto slot = static_cast<int32_t>(choices.size()); slot-- > 0;) {
    rows[slot] = --bounds[experts[slot]];
    slots[rows[slot]] = slot;
  }
}

}  // namespace

void run(const RouteOp& op, const Args<RouteOp>& t, Context& c) {
  const int64_t experts = t.logits.cols;
  c.for_ranges(t.logits.rows, kRoutedTokensPerTask, [&](int64_t begin, int64_t end, int thread) {
    float* weights = c.scratch(thread, experts);
    for (int64_t row = begin; row < end; ++row) {
      const float* logits = t.logits.row(row);
      int32_t* choices = t.choices.row<int32_t>(row);
      choose_experts(logits, experts, op.top, choices);
      const double all = c.simd.exponentiate(logits, logits[choices[0]], 1, experts, weights);
      *t.logsumexp.row(row) = logits[choices[0]] + static_cast<float>(std::log(all));
      double chosen = 0;
      for (int64_t j = 0; j < op.top; ++j) chosen += weights[choices[j]];
      for (int64_t j = 0; j < op.top; ++j)
        t.gates.row(row)[j] = static_cast<float>(weights[choices[j]] / (op.renormalise ? chosen : all));
    }
  });
  sort_by_expert(t.choices, t.routes);
}

void run(const RouteBackwardOp& op, const Args<RouteBackwardOp>& t, Context& c) {
  const int64_t experts = t.logits.cols, top = op.forward.top;
  const bool renormalise = op.forward.renormalise;
  const float* slopes = row_or_null(t.d_probabilities, 0);
  c.for_ranges(t.logits.rows, kRoutedTokensPerTask, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const float *gates = t.gates.row(row), *d_gates = t.d_gates.row(row);
      float* d = t.d_logits.row(row);  // first the probabilities
      c.simd.exponentiate(t.logits.row(row), *t.logsumexp.row(row), 1, experts, d);
      const float delta = c.simd.dot(gates, d_gates, top);
      const float mean = (slopes ? c.simd.dot(d, slopes, experts) : 0) + (renormalise ? 0 : delta);
      for (int64_t e = 0; e < experts; ++e) d[e] *= (slopes ? slopes[e] : 0) - mean;
      for (int64_t j = 0; j < top; ++j)
        d[t.choices.row<int32_t>(row)[j]] += gates[j] * (d_gates[j] - (renormalise ? delta : 0));
    }
  });
}

void run(const ExpertLoadOp&, const Args<ExpertLoadOp>& t, Context& c) {
  const int64_t experts = t.logits.cols;
  float *probabilities = c.scratch(0, experts), *counts = t.load.row(0), *sums = t.load.row(1);
  for (int64_t e = 0; e < experts; ++e) {
    counts[e] = static_cast<float>(index_at(t.bounds, e + 1) - index_at(t.bounds, e));
    sums[e] = 0;
  }
  for (int64_t row = 0; row < t.logits.rows; ++row) {
    c.simd.exponentiate(t.logits.row(row), *t.logsumexp.row(row), 1, experts, probabilities);
    c.simd.add(sums, probabilities, experts, sums);
  }
  for (int64_t i = 0; i < t.earlier.rows; ++i)
    c.simd.add(t.load.row(i), t.earlier.row(i), experts, t.load.row(i));
}

void run(const BalanceLossOp& op, const Args<BalanceLossOp>& t, Context& c) {
  const int64_t experts = t.load.cols;
  const float *counts = t.load.row(0), *scales = t.scale.row(0);
  const double tokens = std::accumulate(counts, counts + experts, 0.0) / static_cast<double>(op.top);
  const double factor = static_cast<double>(experts) / (tokens * tokens);
  double share = 0;
  for (int64_t i = 0; i < t.scale.size(); ++i) share += std::abs(scales[i]);
  *t.total.row(0) += static_cast<float>(static_cast<double>(t.scale.size()) * factor *
                                        c.simd.dot(counts, t.load.row(1), experts));
  c.simd.scale(counts, static_cast<float>(op.weight * share * factor), experts, t.d_probabilities.row(0));
}

}  // namespace lathe::cpu
