#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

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

// Passes over a row as long as the vocabulary. It is cut into the same chunks whether one thread takes them
// all or, with `shared`, all threads divide them.
class VocabularyPasses {
 public:
  static constexpr int64_t kChunk = 1024;

  VocabularyPasses(Context& c, int64_t count, bool shared)
      : c_(c), count_(count), shared_(shared), maxima_(ceil_div(count, kChunk)), sums_(maxima_.size()) {}

  float largest(const float* x) {
    each([&](int64_t chunk, int64_t first, int64_t size) {
      maxima_[chunk] = c_.simd.largest(x + first, size);
    });
    return c_.simd.largest(maxima_.data(), std::ssize(maxima_));
  }

  // After largest(). NaN logits match nothing; the last token then stands in, and its log-probability is NaN.
  int64_t argmax(const float* x, float largest) const {
    const auto chunk =
        std::find_if(maxima_.begin(), maxima_.end() - 1, [&](float own) { return !(own < largest); });
    return std::find(x + (chunk - maxima_.begin()) * kChunk, x + count_ - 1, largest) - x;
  }

  // As VectorKernels::exponentiate.
  double exponentiate(const float* x, float shift, float factor, float* y) {
    each([&](int64_t chunk, int64_t first, int64_t size) {
      sums_[chunk] = c_.simd.exponentiate(x + first, shift, factor, size, y + first);
    });
    return std::accumulate(sums_.begin(), sums_.end(), 0.0);
  }

  // The sum of the weights that reach `threshold`.
  double sum_kept(const float* weights, float threshold) {
    each([&](int64_t chunk, int64_t first, int64_t size) {
      double sum = 0;
      for (int64_t j = first; j < first + size; ++j) {
        if (weights[j] >= threshold) sum += weights[j];
      }
      sums_[chunk] = sum;
    });
    return std::accumulate(sums_.begin(), sums_.end(), 0.0);
  }

  // After either of those two: the token at which the kept weights add up to more than `mass`.
  int64_t find(const float* weights, float threshold, double mass, int64_t otherwise) const {
    int64_t chunk = 0, token = otherwise;
    double sum = 0;
    while (chunk + 1 < std::ssize(sums_) && sum + sums_[chunk] <= mass) sum += sums_[chunk++];
    for (int64_t j = chunk * kChunk; j < count_ && sum <= mass; ++j) {
      if (weights[j] >= threshold) sum += weights[token = j];
    }
    return token;
  }

 private:
  template <class Task>
  void each(const Task& task) const {
    const auto chunk = [&](int64_t begin, int64_t end, int) { task(begin / kChunk, begin, end - begin); };
    if (shared_) return c_.for_ranges(count_, kChunk, chunk);
    for (int64_t begin = 0; begin < count_; begin += kChunk)
      chunk(begin, std::min(begin + kChunk, count_), 0);
  }

  Context& c_;
  int64_t count_;
  bool shared_;
  std::vector<float> maxima_;
  std::vector<double> sums_;
};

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

void sample_one(Context& c, int thread, const Args<SampleOp>& t, int64_t index, bool shared) {
  SamplingParams params;
  std::memcpy(static_cast<void*>(&params), t.params.address(index, 0), sizeof params);
  const int64_t count = t.logits.cols;
  float *weights = c.scratch(thread, 3 * count), *spare = weights + count, *adjusted = spare + count;
  const float *raw = t.logits.row(params.row), *logits = raw;
  VocabularyPasses passes(c, count, shared);
  const float raw_max = passes.largest(raw);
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
  const float max_logit = logits == raw ? raw_max : passes.largest(logits);
  int64_t token = passes.argmax(logits, max_logit);
  const auto log_prob = [&](float factor) {
    return static_cast<float>((raw[token] - raw_max) * factor -
                              std::log(passes.exponentiate(raw, raw_max, factor, spare)));
  };

  float* log_probs = t.log_probs.row(index);
  log_probs[1] = log_probs[2] = 0;
  if (params.temperature > 0) {
    const float factor = 1 / params.temperature;
    double total = passes.exponentiate(logits, max_logit, factor, weights);
    const float threshold = std::max(filter_threshold(params, weights, count, total, spare), 0x1p-126f);
    if (threshold > 0x1p-126f) total = passes.sum_kept(weights, threshold);
    token = passes.find(weights, threshold, params.uniform * total, token);
    log_probs[1] = log_prob(factor);
    log_probs[2] = static_cast<float>((logits[token] - max_logit) * factor - std::log(total));
  }
  log_probs[0] = params.temperature == 1 ? log_probs[1] : log_prob(1);
  *t.tokens.row<int32_t>(index) = static_cast<int32_t>(token);
}

}  // namespace

void run(const SampleOp&, const Args<SampleOp>& t, Context& c) {
  // Sharing a row costs a hand-off for each pass, and top-p's sort stays serial.
  if (t.params.rows > std::max(c.thread_count() / 16, 1)) {
    return c.for_ranges(t.params.rows, 1,
                        [&](int64_t index, int64_t, int thread) { sample_one(c, thread, t, index, false); });
  }
  [[maybe_unused]] const FlushSubnormals flush;
  for (int64_t index = 0; index < t.params.rows; ++index) sample_one(c, 0, t, index, true);
}

}  // namespace lathe::cpu
