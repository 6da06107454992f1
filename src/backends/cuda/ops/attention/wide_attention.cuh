#pragma once

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/attention/cache.cuh"

// Attention for heads whose tiles would not fit in shared memory, such as the 512 columns of Gemma 4's full
// layers. A warp takes one head of one token and goes a key at a time, without tensor cores.
namespace lathe::cuda {

constexpr int64_t kWidestTiledHead = 256;

// The rows that hold the first positions of a sequence that continues a shared prompt.
struct SharedPrompt {
  int row = 0, length = 0;

  __device__ static SharedPrompt of(View<int32_t> offsets, View<int32_t> prompts, int sequence) {
    const int prompt = prompts ? prompts[sequence] : -1;
    if (prompt < 0) return {};
    return {offsets[prompt], offsets[prompt + 1] - offsets[prompt]};
  }

  // In a sequence whose own rows start at `first_row`.
  __device__ int row_of(int position, int first_row) const {
    return length > 0 && position < length ? row + position : first_row + position - length;
  }
};

// One past the last sequence whose queries see the keys of `sequence`.
__device__ inline int end_of_continuations(View<int32_t> prompts, int sequence, int sequences) {
  int end = sequence + 1;
  while (prompts && end < sequences && prompts[end] == sequence) ++end;
  return end;
}

// The operands of the forward pass, with or without a cache.
template <class T>
struct WideAttention {
  AttentionOp op;
  View<T> qkv;
  View<int32_t> offsets, prompts;
  int sequences;
  PagedKvCache<T> cache;

  WideAttention(const AttentionOp& op, const Tensor& qkv, const Tensor& offsets, const Tensor& prompts,
                const PagedKvCache<T>& cache = {})
      : op(op),
        qkv(qkv),
        offsets(offsets),
        prompts(prompts),
        sequences(static_cast<int>(offsets.rows) - 1),
        cache(cache) {}

  __device__ int sequence_of(int row) const {
    return last_at_or_before(row, sequences, [&](int s) { return offsets[s]; });
  }
};

// A head's columns, dealt out over the lanes.
struct WideHead {
  static constexpr int kEach = 16, kMostColumns = kEach * kWarp;
  float values[kEach] = {};

  template <class T>
  __device__ static WideHead read(const T* from, int64_t width) {
    WideHead head;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i * kWarp + lane_index() < width) head.values[i] = widen(from[i * kWarp + lane_index()]);
    }
    return head;
  }

  template <class T>
  __device__ void write(T* to, int64_t width, float scale) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i * kWarp + lane_index() < width) to[i * kWarp + lane_index()] = narrow<T>(values[i] * scale);
    }
  }

  __device__ float dot(const WideHead& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) sum += values[i] * other.values[i];
    return warp_reduce(sum);
  }

  // this = kept * this + weight * other
  __device__ void add(float weight, const WideHead& other, float kept = 1) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = kept * values[i] + weight * other.values[i];
  }
};

inline Grid wide_grid(const AttentionOp& op, int64_t rows, int64_t heads) {
  require_at_most(op.heads.width, op.dropout ? kWidestTiledHead : WideHead::kMostColumns,
                  op.dropout ? "columns in a head with attention dropout" : "columns in a head");
  return {.x = rows, .y = heads, .threads = kWarp};
}

template <class T>
__global__ void wide_attention_kernel(const __grid_constant__ WideAttention<T> a, View<T> y,
                                      View<float> logsumexps, View<float> sinks) {
  const int row = static_cast<int>(blockIdx.x), head = static_cast<int>(blockIdx.y);
  if (row >= a.offsets[a.sequences]) return;  // it only pads a CUDA graph's batch
  const Heads& heads = a.op.heads;
  const int sequence = a.sequence_of(row), start = a.offsets[sequence],
            shared = head / static_cast<int>(heads.group());
  const SharedPrompt prompt = SharedPrompt::of(a.offsets, a.prompts, sequence);
  const int position = a.cache.memory ? a.cache.positions[row] : prompt.length + row - start;
  const int64_t to_values = heads.key_value_width() * (a.cache.memory ? kPageTokens : 1);
  const WideHead query = WideHead::read(a.qkv.at(row, head * heads.width), heads.width);
  WideHead result;
  float maximum = sinks ? sinks.data[head] : -INFINITY, total = sinks ? 1 : 0;
  for (int seen = static_cast<int>(a.op.first_key(position)); seen <= position; ++seen) {
    const T* key = a.cache.memory ? a.cache.head(a.cache.slot(sequence, seen), shared)
                                  : a.qkv.at(prompt.row_of(seen, start), heads.key_column(shared));
    const float score = a.op.scale * query.dot(WideHead::read(key, heads.width)),
                new_max = fmaxf(maximum, score);
    const float kept = expf(maximum - new_max), weight = expf(score - new_max);
    result.add(weight, WideHead::read(key + to_values, heads.width), kept);
    total = kept * total + weight;
    maximum = new_max;
  }
  result.write(y.at(row, head * heads.width), heads.width, 1 / total);
  if (logsumexps && lane_index() == 0) *logsumexps.at(row, head) = maximum + logf(total);
}

// Also writes `delta`, each query's y . dy, for the kernel below.
template <class T>
__global__ void wide_query_gradient_kernel(const __grid_constant__ WideAttention<T> a, View<T> y,
                                           View<float> logsumexps, View<T> dy, View<float> delta,
                                           View<T> d_qkv) {
  const int row = static_cast<int>(blockIdx.x), head = static_cast<int>(blockIdx.y);
  const Heads& heads = a.op.heads;
  const int sequence = a.sequence_of(row), start = a.offsets[sequence];
  const SharedPrompt prompt = SharedPrompt::of(a.offsets, a.prompts, sequence);
  const int position = prompt.length + row - start;
  const int64_t column = head * heads.width, shared = head / heads.group();
  const WideHead query = WideHead::read(a.qkv.at(row, column), heads.width),
                 d_result = WideHead::read(dy.at(row, column), heads.width);
  const float own_delta = d_result.dot(WideHead::read(y.at(row, column), heads.width));
  WideHead d_query;
  for (int place = static_cast<int>(a.op.first_key(position)); place <= position; ++place) {
    const int seen = prompt.row_of(place, start);
    const WideHead key = WideHead::read(a.qkv.at(seen, heads.key_column(shared)), heads.width);
    const float weight = expf(a.op.scale * query.dot(key) - *logsumexps.at(row, head));
    const float d_weight =
        d_result.dot(WideHead::read(a.qkv.at(seen, heads.value_column(shared)), heads.width));
    d_query.add(weight * (d_weight - own_delta), key);
  }
  d_query.write(d_qkv.at(row, column), heads.width, a.op.scale);
  if (lane_index() == 0) *delta.at(row, head) = own_delta;
}

// A warp sums over the queries that see its key, so nothing is added atomically.
template <class T>
__global__ void wide_key_gradient_kernel(const __grid_constant__ WideAttention<T> a, View<float> logsumexps,
                                         View<T> dy, View<float> delta, View<T> d_qkv) {
  const int row = static_cast<int>(blockIdx.x), sequence = a.sequence_of(row);
  const Heads& heads = a.op.heads;
  const int64_t shared = blockIdx.y, start = a.offsets[sequence], end = a.offsets[sequence + 1];
  const WideHead key = WideHead::read(a.qkv.at(row, heads.key_column(shared)), heads.width),
                 value = WideHead::read(a.qkv.at(row, heads.value_column(shared)), heads.width);
  WideHead d_key, d_value;
  const int last = end_of_continuations(a.prompts, sequence, a.sequences);
  for (int s = sequence; s < last; ++s) {
    // Positions count from the start of the key's sequence here.
    const int64_t origin = s == sequence ? start : a.offsets[s] - (end - start);
    for (int64_t seer = s == sequence ? row : a.offsets[s];
         seer < a.offsets[s + 1] && start + a.op.first_key(seer - origin) <= row; ++seer) {
      for (int64_t head = shared * heads.group(); head < (shared + 1) * heads.group(); ++head) {
        const WideHead query = WideHead::read(a.qkv.at(seer, head * heads.width), heads.width),
                       d_result = WideHead::read(dy.at(seer, head * heads.width), heads.width);
        const float weight = expf(a.op.scale * query.dot(key) - *logsumexps.at(seer, head));
        d_key.add(weight * (d_result.dot(value) - *delta.at(seer, head)), query);
        d_value.add(weight, d_result);
      }
    }
  }
  d_key.write(d_qkv.at(row, heads.key_column(shared)), heads.width, a.op.scale);
  d_value.write(d_qkv.at(row, heads.value_column(shared)), heads.width, 1);
}

}  // namespace lathe::cuda
