#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {
namespace {

// The smallest unnormalised probability that top-k, top-p and min-p keep. The largest is 1. `spare` has room
// for all of them.
float filter_threshold(const SamplingParams& params, const float* weights, int64_t count, double total,
                       float* spare) {
  float threshold = 0;
  float* end = spare;
  if (params.top_k > 0 && params.top_k < count) {
    end = std::partial_sort_copy(weights, weights + count, spare, spare + params.top_k, std::greater{});
    threshold = end[-1];
    total = 0;
    for (int64_t j = 0; j < count; ++j) {
      if (weights[j] >= threshold) total += weights[j];
    }
  } else if (params.top_p < 1) {
    // Weights below this floor cannot add up to what top-p leaves out, and skipping them makes the sort
    // short.
    const auto floor = static_cast<float>(total * (1 - params.top_p) / static_cast<double>(count));
    end = std::copy_if(weights, weights + count, spare, [floor](float weight) { return weight >= floor; });
    std::sort(spare, end, std::greater{});
  }
  double mass = 0;
  for (const float* weight = spare;
       params.top_p < 1 && weight < end && (weight == spare || mass < params.top_p * total); ++weight) {
    mass += *weight;
    threshold = *weight;
  }
  return std::max(threshold, params.min_p);
}

// The argmax. NaN logits match nothing; the last token then stands in, and its log-probability is NaN.
int64_t argmax(const VectorKernels& simd, const float* logits, int64_t count, float max_logit) {
  constexpr int64_t kChunk = 512;
  int64_t first = 0;
  while (first + kChunk < count && simd.largest(logits + first, kChunk) < max_logit) first += kChunk;
  return std::find(logits + first, logits + count - 1, max_logit) - logits;
}

// A grammar allows nearly all tokens or nearly none, so most words are whole and the rest have few zeros.
void apply_token_mask(const uint32_t* mask, int64_t count, float* logits) {
  for (int64_t first = 0; first < count; first += 32) {
    const uint32_t word = mask[first / 32];
    const int64_t width = std::min<int64_t>(32, count - first);
    if (word == 0) {
      std::fill_n(logits + first, width, -INFINITY);
      continue;
    }
    for (uint32_t banned = ~word; banned != 0 && std::countr_zero(banned) < width; banned &= banned - 1)
      logits[first + std::countr_zero(banned)] = -INFINITY;
  }
}

void sample_one(Context& c, int thread, const Args<SampleOp>& t, int64_t index) {
  const VectorKernels& simd = c.simd;
  SamplingParams params;
  std::memcpy(static_cast<void*>(&params), t.params.address(index, 0), sizeof params);
  const int64_t count = t.logits.cols;
  float *weights = c.scratch(thread, 3 * count), *spare = weights + count, *adjusted = spare + count;
  const float *raw = t.logits.row(params.row), *logits = raw;
  const float raw_max = simd.largest(raw, count);
  if (params.changes_logits()) {
    logits = adjusted;
    std::copy_n(raw, count, adjusted);
    for (int64_t k = params.seen_begin; k < params.seen_end; ++k) {
      SeenToken seen;
      std::memcpy(static_cast<void*>(&seen), t.seen.address(k, 0), sizeof seen);
      adjusted[seen.token] = params.adjusted(raw[seen.token], seen);
    }
    if (params.mask >= 0) apply_token_mask(t.masks.row<uint32_t>(params.mask), count, adjusted);
  }
  const float max_logit = logits == raw ? raw_max : simd.largest(logits, count);
  int64_t token = argmax(simd, logits, count, max_logit);
  const auto log_prob = [&](float factor) {
    return static_cast<float>((raw[token] - raw_max) * factor -
                              std::log(simd.exponentiate(raw, raw_max, factor, count, spare)));
  };

  float* log_probs = t.log_probs.row(index);
  log_probs[1] = log_probs[2] = 0;
  if (params.temperature > 0) {
    const float factor = 1 / params.temperature;
    double total = simd.exponentiate(logits, max_logit, factor, count, weights);
    const float threshold = std::max(filter_threshold(params, weights, count, total, spare), 0x1p-126f);
    if (threshold > 0x1p-126f) {
      total = 0;
      for (int64_t j = 0; j < count; ++j) {
        if (weights[j] >= threshold) total += weights[j];
      }
    }
    double mass = 0;
    for (int64_t j = 0; j < count && mass <= params.uniform * total; ++j) {
      if (weights[j] >= threshold) mass += weights[token = j];
    }
    log_probs[1] = log_prob(factor);
    log_probs[2] = static_cast<float>((logits[token] - max_logit) * factor - std::log(total));
  }
  log_probs[0] = params.temperature == 1 ? log_probs[1] : log_prob(1);
  *t.tokens.row<int32_t>(index) = static_cast<int32_t>(token);
}

}  // namespace

void run(const SampleOp&, const Args<SampleOp>& t, Context& c) {
  c.for_each(t.params.rows, [&](int64_t index, int thread) { sample_one(c, thread, t, index); });
}

}  // namespace lathe::cpu
