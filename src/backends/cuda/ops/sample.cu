// A block samples a token without sorting: each filter is a threshold on the logits, found by bisection over
// a short list of candidates. Every sum has a fixed order, so sampling is deterministic.
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// Calls f(token, logit) for this thread's part of the logits.
template <class Function>
__device__ void each_logit(const float* logits, int count, Function f) {
  each_own_pack(count, [&](int first, int left) {
    const Floats values = load(logits + first, left);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < left) f(first + i, values[i]);
    }
  });
}

struct Argmax {
  float logit;
  int token;        // the first to reach it; with NaN logits, the last of all
  float own_logit;  // the largest that this thread saw
};

__device__ Argmax find_argmax(const float* logits, int count) {
  float own = -INFINITY;
  int token = count - 1;
  each_logit(logits, count, [&](int at, float logit) {
    token = logit > own ? at : token;
    own = fmaxf(own, logit);
  });
  const float top = block_reduce<Max>(own);
  // A token's number is exact in a float.
  const float first = -block_reduce<Max>(own == top ? -static_cast<float>(token) : -INFINITY);
  return {top, static_cast<int>(first), own};
}

// The probabilities of the logits from `threshold` up, before they are divided by their sum.
struct SoftmaxWeights {
  float top, factor;
  float threshold = -INFINITY;

  __device__ float exponent(float logit) const { return (logit - top) * factor; }
  __device__ float operator()(float logit) const { return logit < threshold ? 0 : __expf(exponent(logit)); }

  __device__ float total(const float* logits, int count) const {
    float sum = 0;
    each_logit(logits, count, [&](int, float logit) { sum += (*this)(logit); });
    return block_reduce(sum);
  }
};

// The largest threshold at which the block's sum of own(threshold) is positive and reaches `need`, or else
// minus infinity. It searches bit by bit over an integer key that sorts like the float.
template <class Own>
__device__ float bisect(float need, Own own) {
  constexpr uint32_t kSign = 0x80000000u;
  const auto to_float = [](uint32_t key) { return __uint_as_float(key & kSign ? key ^ kSign : ~key); };
  uint32_t key = 0;
#pragma unroll 1
  for (uint32_t bit = kSign; bit != 0; bit >>= 1) {
    const float sum = block_reduce(own(to_float(key | bit)));
    if (sum > 0 && sum >= need) key |= bit;
  }
  return fmaxf(to_float(key), -INFINITY);  // key 0 is a NaN
}

// This thread's logits from a floor up. Its list is every thread_count()-th element of the memory.
class Candidates {
 public:
  __device__ Candidates(const float* logits, int count, float floor, float* memory)
      : list_(memory + thread_index()) {
    each_logit(logits, count, [&](int, float logit) {
      if (logit >= floor) list_[size_++ * thread_count()] = logit;
    });
  }

  template <class Measure>
  __device__ float sum_from(float threshold, Measure measure) const {
    float sum = 0;
    for (int i = 0; i < size_; ++i) {
      const float logit = list_[i * thread_count()];
      if (logit >= threshold) sum += measure(logit);
    }
    return sum;
  }

 private:
  float* list_;
  int size_ = 0;
};

// The smallest logit that top-k, top-p and min-p keep.
__device__ float filter_threshold(const SamplingParams& params, const float* logits, int count,
                                  const Argmax& top, float* memory) {
  const float by_min_p = top.logit + params.temperature * logf(params.min_p);
  const bool has_top_k = params.top_k > 0 && params.top_k < count;
  if (!has_top_k && params.top_p >= 1) return by_min_p;
  SoftmaxWeights weigh{top.logit, 1 / params.temperature};
  const auto top_k = static_cast<float>(params.top_k);
  float total = 0, floor;
  if (has_top_k) {
    // The k-th largest of the threads' maxima is no more than the k-th largest logit.
    floor = bisect(top_k, [&](float threshold) { return top.own_logit >= threshold ? 1.0f : 0.0f; });
  } else {
    // Logits below this floor cannot add up to half of what top-p leaves out.
    total = weigh.total(logits, count);
    floor = top.logit + params.temperature * logf(total * (1 - params.top_p) / static_cast<float>(2 * count));
  }
  const Candidates candidates(logits, count, floor, memory);
  if (has_top_k) {
    weigh.threshold =
        bisect(top_k, [&](float from) { return candidates.sum_from(from, [](float) { return 1.0f; }); });
    total = block_reduce(candidates.sum_from(weigh.threshold, weigh));
  }
  const float by_top_p =
      params.top_p < 1
          ? bisect(params.top_p * total, [&](float from) { return candidates.sum_from(from, weigh); })
          : -INFINITY;
  return fmaxf(fmaxf(weigh.threshold, by_top_p), by_min_p);
}

// Inverse CDF sampling: the first token at which the running weight passes `target`. Each round gives a warp
// to each part of the range and narrows the range to one part. If rounding leaves the target out of reach,
// the last part with any weight wins.
__device__ int find_token(const float* logits, int count, const SoftmaxWeights& weigh, float target,
                          int fallback) {
  __shared__ float of_parts[kWarp];
  int begin = 0;
  for (int end = count; end - begin > 1;) {
    const int span = (end - begin + warp_count() - 1) / warp_count();
    const int first = begin + warp_index() * span, last = min(first + span, end);
    float sum = 0;
#pragma unroll 4
    for (int token = first + lane_index(); token < last; token += kWarp) sum += weigh(logits[token]);
    sum = warp_reduce(sum);
    __syncthreads();
    if (lane_index() == 0) of_parts[warp_index()] = sum;
    __syncthreads();
    int chosen = -1;
    float before = 0, running = 0;
    for (int part = 0; part < warp_count() && running <= target; ++part) {
      if (!(of_parts[part] > 0)) continue;
      chosen = part;
      before = running;
      running += of_parts[part];
    }
    if (chosen < 0) return fallback;
    target -= before;
    begin += chosen * span;
    end = min(begin + span, end);
  }
  return begin;
}

// Row b of `memory` is block b's: adjusted logits, then candidates.
__global__ void __launch_bounds__(kMaxThreads)
    sample_kernel(View<float> all_logits, int count, View<int32_t> all_params, int sample_count,
                  View<int32_t> seen, View<int32_t> masks, View<float> memory, View<int32_t> tokens,
                  View<float> log_probs) {
  float *adjusted = memory.at(blockIdx.x), *candidates = adjusted + memory.stride / 2;
  for (int index = static_cast<int>(blockIdx.x); index < sample_count; index += static_cast<int>(gridDim.x)) {
    const SamplingParams params = *reinterpret_cast<const SamplingParams*>(all_params.at(index));
    const float *raw = all_logits.at(params.row), *logits = raw;
    const Argmax raw_top = find_argmax(raw, count);
    Argmax top = raw_top;
    if (params.changes_logits()) {
      __syncthreads();
      each_own_pack(count, [&](int at, int left) { store(adjusted + at, left, load(raw + at, left)); });
      __syncthreads();
      for (int k = params.seen_begin + thread_index(); k < params.seen_end; k += thread_count()) {
        const SeenToken entry = *reinterpret_cast<const SeenToken*>(seen.at(k));
        adjusted[entry.token] = params.adjusted(raw[entry.token], entry);
      }
      __syncthreads();
      for (int at = thread_index(); at < count && params.mask >= 0; at += thread_count()) {
        if ((*masks.at(params.mask, at / 32) >> (at % 32) & 1) == 0) adjusted[at] = -INFINITY;
      }
      __syncthreads();
      logits = adjusted;
      top = find_argmax(logits, count);
    }

    int token = top.token;
    const auto raw_log_prob = [&](float factor) {
      const SoftmaxWeights weigh{raw_top.logit, factor};
      return weigh.exponent(raw[token]) - logf(weigh.total(raw, count));
    };
    float tempered = 0, sampled = 0;
    if (params.temperature > 0) {
      const SoftmaxWeights weigh{top.logit, 1 / params.temperature,
                                 filter_threshold(params, logits, count, top, candidates)};
      const float total = weigh.total(logits, count);
      token = find_token(logits, count, weigh, params.uniform * total, token);
      sampled = weigh.exponent(logits[token]) - logf(total);
      tempered = raw_log_prob(weigh.factor);
    }
    const float untempered = params.temperature == 1 ? tempered : raw_log_prob(1);
    if (thread_index() != 0) continue;
    tokens[index] = token;
    *log_probs.at(index, 0) = untempered;
    *log_probs.at(index, 1) = tempered;
    *log_probs.at(index, 2) = sampled;
  }
}

}  // namespace

void run(const SampleOp&, const Args<SampleOp>& t, Context& c) {
  constexpr int64_t kScratchFloats = Context::kScratchBytes / 4;
  require_at_most(t.logits.cols, kScratchFloats / 2, "tokens in a vocabulary");
  // find_token() needs two warps to narrow anything.
  const int threads = std::max(threads_for_row(t.logits.cols / 8), 2 * kWarp);
  const int64_t floats = 2 * round_up(t.logits.cols, threads * kPack);
  const Tensor memory = Tensor::dense(c.scratch, std::min(t.params.rows, kScratchFloats / floats), floats);
  launch(c, sample_kernel, {.x = memory.rows, .threads = threads}, t.logits, t.logits.cols, t.params,
         t.params.rows, t.seen, t.masks, memory, t.tokens, t.log_probs);
}

}  // namespace lathe::cuda
