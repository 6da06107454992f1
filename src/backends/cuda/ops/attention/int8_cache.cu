// Paged attention over an int8 cache, without tensor cores. For each KV head, a page holds the codes of the
// keys [width, kPageTokens] and of the values [kPageTokens, width], and then the scales of both.
#include "backends/cuda/ops/attention/wide_attention.cuh"
#include "backends/cuda/ops/kernels.h"
#include "quant/kv_codec.h"

namespace lathe::cuda {
namespace {

constexpr int kInt8AttentionWarps = 8;

struct Int8Page {
  int8_t *keys, *values;
  float *key_scales, *value_scales;

  __device__ static Int8Page of(const CachedAttentionOp& op, const PagedKvCache<int32_t>& cache, int sequence,
                                int position, int64_t head) {
    const int32_t page = cache.pages[cache.page_offsets[sequence] + position / kPageTokens];
    auto* codes = reinterpret_cast<int8_t*>(cache.memory.at(page, head * op.head_elements()));
    const int64_t size = cache.width * kPageTokens;
    auto* scales = reinterpret_cast<float*>(codes + 2 * size);
    return {codes, codes + size, scales, scales + kPageTokens};
  }
};

// A warp for each key head and each value head of a token. One lane runs the codec that all backends share.
template <class T>
__global__ void write_int8_cache_kernel(CachedAttentionOp op, View<T> qkv, PagedKvCache<int32_t> cache) {
  __shared__ float x[WideHead::kMostColumns];
  const Heads heads = op.attention.heads;
  const int row = static_cast<int>(blockIdx.x);
  if (row >= cache.offsets[cache.sequences]) return;  // it only pads a CUDA graph's batch
  const int64_t index = blockIdx.y;
  for (int i = thread_index(); i < cache.width; i += kWarp)
    x[i] = widen(*qkv.at(row, heads.key_column(index) + i));
  __syncthreads();
  if (thread_index() != 0) return;
  const int sequence = last_at_or_before(row, cache.sequences, [&](int s) { return cache.offsets[s]; });
  const Int8Page page = Int8Page::of(op, cache, sequence, cache.positions[row], index % heads.key_value);
  const int64_t slot = cache.positions[row] % kPageTokens;
  if (index < heads.key_value) {
    hadamard(x, heads.width);
    page.key_scales[slot] = quantize_head(x, heads.width, page.keys + slot, kPageTokens);
  } else {
    page.value_scales[slot] = quantize_head(x, heads.width, page.values + slot * heads.width, 1);
  }
}

// A block for each query. Its warps take turns at runs of kWarp keys: a lane scores one key, and then sums
// its own columns of all their values.
template <class T>
__global__ void int8_attention_kernel(CachedAttentionOp op, View<T> qkv, PagedKvCache<int32_t> cache,
                                      View<T> y, View<float> sinks) {
  __shared__ float query[WideHead::kMostColumns], parts[kInt8AttentionWarps][WideHead::kMostColumns];
  const int row = static_cast<int>(blockIdx.x), head = static_cast<int>(blockIdx.y), width = cache.width;
  if (row >= cache.offsets[cache.sequences]) return;
  const float scale = op.attention.scale / static_cast<float>(hadamard_size(width));
  for (int i = thread_index(); i < width; i += thread_count())
    query[i] = scale * widen(*qkv.at(row, head * width + i));
  __syncthreads();
  if (thread_index() == 0) hadamard(query, width);
  __syncthreads();

  const int sequence = last_at_or_before(row, cache.sequences, [&](int s) { return cache.offsets[s]; });
  const int position = cache.positions[row], first_seen = static_cast<int>(op.attention.first_key(position));
  WideHead result;
  float maximum = -INFINITY, total = 0;  // the total is of this lane's keys
  for (int first = (first_seen / kWarp + warp_index()) * kWarp; first <= position;
       first += kInt8AttentionWarps * kWarp) {
    const Int8Page page = Int8Page::of(op, cache, sequence, first, head / op.attention.heads.group());
    const int64_t first_slot = first % kPageTokens, slot = first_slot + lane_index();
    const bool is_seen = first + lane_index() >= first_seen && first + lane_index() <= position;
    float score = 0;
    for (int i = 0; i < width; ++i) score += query[i] * static_cast<float>(page.keys[i * kPageTokens + slot]);
    score = is_seen ? score * page.key_scales[slot] : -INFINITY;
    const float new_max = fmaxf(maximum, warp_reduce<Max>(score));
    const float kept = expf(maximum - new_max), weight = expf(score - new_max);
    const float factor = is_seen ? weight * page.value_scales[slot] : 0;
    total = kept * total + weight;
    maximum = new_max;
    result.add(0, {}, kept);
    for (int key = 0; key < min(kWarp, position + 1 - first); ++key) {
      const float key_factor = __shfl_sync(kAllLanes, factor, key);
      const int8_t* codes = page.values + (first_slot + key) * width + lane_index();
#pragma unroll
      for (int i = 0; i < WideHead::kEach; ++i) {
        if (i * kWarp + lane_index() < width)
          result.values[i] += key_factor * static_cast<float>(codes[i * kWarp]);
      }
    }
  }

  const float sink = sinks ? sinks.data[head] : -INFINITY, top = fmaxf(block_reduce<Max>(maximum), sink);
  const float kept = expf(maximum - top), sum = block_reduce(kept * total) + expf(sink - top);
  result.write(parts[warp_index()], width, kept / sum);
  __syncthreads();
  for (int i = thread_index(); i < width; i += thread_count()) {
    float value = 0;
    for (const auto& part : parts) value += part[i];
    *y.at(row, head * width + i) = narrow<T>(value);
  }
}

}  // namespace

void int8_cached_attention(const CachedAttentionOp& op, const Args<CachedAttentionOp>& t, Context& c) {
  const Heads& heads = op.attention.heads;
  require_at_most(heads.width, WideHead::kMostColumns, "columns in a head");
  const PagedKvCache<int32_t> cache(heads, t);
  with_type(t.qkv.dtype, [&]<class T>(T) {
    launch(c, write_int8_cache_kernel<T>,
           {.x = op.reads_only() ? 0 : t.qkv.rows, .y = 2 * heads.key_value, .threads = kWarp}, op, t.qkv,
           cache);
    launch(c, int8_attention_kernel<T>,
           {.x = t.qkv.rows, .y = heads.query, .threads = kInt8AttentionWarps * kWarp}, op, t.qkv, cache, t.y,
           t.sinks);
  });
}

}  // namespace lathe::cuda
