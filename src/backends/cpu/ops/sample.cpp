#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {
namespace {

// The least weight that top-k, top-p and min-p keep. The largest weight is 1. `spare` has room for all of
// them.
float least_kept(const SamplingParams& draw, const float* weights, int64_t count, double total,
                 float* spare) {
  float least = 0;
  float* end = spare;
  if (draw.top_k > 0 && draw.top_k < count) {
    end = std::partial_sort_copy(weights, weights + count, spare, spare + draw.top_k, std::greater{});
    least = end[-1];
    total = 0;
    for (int64_t j = 0; j < count; ++j) {
      if (weights[j] >= least) total += weights[j];
    }
  } else if (draw.top_p < 1) {
    // Weights below this floor cannot add up to what top-p leaves out, and skipping them makes the sort
    // short.
    const auto floor = static_cast<float>(total * (1 - draw.top_p) / static_cast<double>(count));
    end = std::copy_if(weights, weights + count, spare, [floor](float weight) { return weight >= floor; });
    std::sort(spare, end, std::greater{});
  }
  double mass = 0;
  for (const float* weight = spare;
       draw.top_p < 1 && weight < end && (weight == spare || mass < draw.top_p * total); ++weight) {
    mass += *weight;
    least = *weight;
  }
  return std::max(least, draw.min_p);
}

// Logits that are NaN match nothing; the last token then stands in, and its log-probability is NaN.
int64_t first_with(const VectorKernels& simd, const float* logits, int64_t count, float peak) {
  constexpr int64_t kStretch = 512;
  int64_t first = 0;
  while (first + kStretch < count && simd.largest(logits + first, kStretch) < peak) first += kStretch;
  return std::find(logits + first, logits + count - 1, peak) - logits;
}

void draw_one(Context& c, int thread, const Args<SampleOp>& t, int64_t index) {
  const VectorKernels& simd = c.simd;
  SamplingParams draw;
  std::memcpy(static_cast<void*>(&draw), t.draws.address(index, 0), sizeof draw);
  const int64_t count = t.logits.cols;
  float *weights = c.scratch(thread, 3 * count), *spare = weights + count, *penalised = spare + count;
  const float *raw = t.logits.row(draw.row), *logits = raw;
  const float raw_peak = simd.largest(raw, count);
  if (draw.seen_end > draw.seen_begin) {
    logits = penalised;
    std::copy_n(raw, count, penalised);
    for (int64_t k = draw.seen_begin; k < draw.seen_end; ++k) {
      const int32_t* pair = t.seen.row<int32_t>(k);
      penalised[pair[0]] = draw.penalised(raw[pair[0]], pair[1]);
    }
  }
  const float peak = logits == raw ? raw_peak : simd.largest(logits, count);
  int64_t token = first_with(simd, logits, count, peak);
  const auto log_prob = [&](float factor) {
    return static_cast<float>((raw[token] - raw_peak) * factor -
                              std::log(simd.exponentiate(raw, raw_peak, factor, count, spare)));
  };

  float* log_probs = t.log_probs.row(index);
  log_probs[1] = log_probs[2] = 0;
  if (draw.temperature > 0) {
    const float factor = 1 / draw.temperature;
    double total = simd.exponentiate(logits, peak, factor, count, weights);
    const float least = std::max(least_kept(draw, weights, count, total, spare), 0x1p-126f);
    if (least > 0x1p-126f) {
      total = 0;
      for (int64_t j = 0; j < count; ++j) {
        if (weights[j] >= least) total += weights[j];
      }
    }
    double mass = 0;
    for (int64_t j = 0; j < count && mass <= draw.uniform * total; ++j) {
      if (weights[j] >= least) mass += weights[token = j];
    }
    log_probs[1] = log_prob(factor);
    log_probs[2] = static_cast<float>((logits[token] - peak) * factor - std::log(total));
  }
  log_probs[0] = draw.temperature == 1 ? log_probs[1] : log_prob(1);
  *t.tokens.row<int32_t>(index) = static_cast<int32_t>(token);
}

}  // namespace

void run(const SampleOp&, const Args<SampleOp>& t, Context& c) {
  c.for_each(t.draws.rows, [&](int64_t index, int thread) { draw_one(c, thread, t, index); });
}

}  // namespace lathe::cpu
