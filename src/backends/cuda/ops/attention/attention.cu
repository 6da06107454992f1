#include "backends/cuda/ops/attention/attention.cuh"
#include "backends/cuda/ops/attention/attention_plans.h"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// Queries, keys and values lie side by side. Each with its own padding, two blocks would exceed 100 KiB.
template <class Shape>
using ForwardTiles = Tile<typename Shape::T, 3 * Shape::kWidth>;
template <class Shape>
constexpr int kForwardBytes = ForwardTiles<Shape>::bytes(Shape::kRows) + Shape::kStagingBytes;

// The running softmax of a lane's two rows. Scores and maxima are in base 2.
struct OnlineSoftmax {
  float maximum[2] = {-INFINITY, -INFINITY};
  float total[2] = {};  // of this lane's columns

  // Turns a tile's scores into weights, and rescales `result` to the new maxima.
  template <int kKeys, int kWidth>
  __device__ void update(Accumulator<kKeys>& scores, Accumulator<kWidth>& result) {
    float new_max[2] = {maximum[0], maximum[1]}, base[2], correction[2];
    scores.each([&](int half, int, float& score) { new_max[half] = fmaxf(new_max[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      new_max[half] = warp_reduce<Max, 4>(new_max[half]);
      base[half] = new_max[half] == -INFINITY ? 0 : new_max[half];  // a query that has seen no key yet
      correction[half] = exp2_flushed(maximum[half] - base[half]);
      total[half] *= correction[half];
      maximum[half] = new_max[half];
    }
    scores.each(
        [&](int half, int, float& score) { total[half] += score = exp2_flushed(score - base[half]); });
    result.each([&](int half, int, float& sum) { sum *= correction[half]; });
  }
};

// Flash attention's forward pass. A block runs an online softmax for a tile of queries over one split of
// their keys, which come from the paged KV cache if there is one. With one split it writes y. With more
// (split-KV, as in Flash-Decoding), split z writes `parts` and `logsumexps` in its own range of `rows` rows.
// An SM's registers hold three blocks, or one beside two of a matvec.
template <class Shape, class T = typename Shape::T>
__global__ void __launch_bounds__(Shape::kThreads, 3)
    attention_kernel(const __grid_constant__ VarlenBatch<T> batch, PagedKvCache<T> cache, int64_t rows,
                     View<T> y, View<float> parts, View<float> logsumexps, View<float> sinks) {
  constexpr int kRows = Shape::kRows, kWidth = Shape::kWidth;
  static_assert(kForwardBytes<Shape> <=
                (Shape::kTensorCores ? kSharedBytesOfTwoBlocks : kSharedBytesOfOneBlock));
  pdl_release();
  std::byte* next = shared_memory();
  const auto tiles = ForwardTiles<Shape>::take(next, kRows);
  const auto queries = tiles.template part<kWidth>(0), keys = tiles.template part<kWidth>(1),
             values = tiles.template part<kWidth>(2);

  // A sequence's last tiles see the most keys, so they start first.
  const auto location =
      batch.template locate<Shape>(static_cast<int>(gridDim.x - 1 - blockIdx.x), batch.group);
  const int query_count = location.length * batch.group;
  if (location.first >= query_count) return pdl_wait();
  const int past = cache.memory ? cache.positions[location.first_row] : location.prompt.length;
  const int first_position = past + batch.by_group.divide(location.first);
  const int first_seen = static_cast<int>(batch.op.first_key(first_position));
  const int end_seen = past + batch.by_group.divide(min(location.first + kRows, query_count) - 1) + 1;
  const int first_tile = first_seen / kRows, splits = static_cast<int>(gridDim.z);
  const int split_keys = ((end_seen + kRows - 1) / kRows - first_tile + splits - 1) / splits * kRows;
  const int begin = first_tile * kRows + static_cast<int>(blockIdx.z) * split_keys,
            end = min(begin + split_keys, end_seen);

  const auto find_keys = [&](int first) -> const T* {
    if (first >= end) return nullptr;
    return cache.memory ? cache.head(cache.slot(location.sequence, first), blockIdx.y)
                        : batch.keys(location, first).first;
  };
  const auto stride = static_cast<uint32_t>(cache.memory ? batch.width : batch.qkv.stride);
  const int64_t to_values = batch.op.heads.key_value_width() * (cache.memory ? kPageTokens : 1);
  const auto fill_from = [&](auto tile, const T* start, int first) {
    batch.template fill_keys<Shape>(tile, StridedRows<T>{start, stride, first_seen - first, end - first},
                                    location, first);
  };
  const int warp_first = location.first + warp_index() * kWarpRows;
  const auto own_query = [&](int half) {
    return batch.query(location, warp_first + Accumulator<kRows>::row(half));
  };
  const T* key_rows = find_keys(begin);
  pdl_wait();

  if (key_rows) {
    Shape::fill(queries, batch.queries(batch.qkv, location, location.first), batch.width);
    fill_from(keys, key_rows, begin);
    // A decoding block may have only this tile, and should not wait for memory twice.
    fill_from(values, key_rows + to_values, begin);
  }
  DropoutMask masks[2];
  if constexpr (Shape::kGeneral) {
    masks[0] = masks[1] = batch.op.dropout.mask(0);
    masks[0].stream = batch.mask(own_query(0)).stream;
    masks[1].stream = batch.mask(own_query(1)).stream;
  }

  // The two tiles take turns: the values arrive while the keys are multiplied, and the next keys while the
  // values are. Warps without queries only copy.
  const bool has_queries = warp_first < query_count;
  Accumulator<kWidth> result;
  OnlineSoftmax softmax;
  // A sink is the first score of the first split, and one of a row's four lanes counts it.
  if (sinks && blockIdx.z == 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax.maximum[half] = sinks.data[own_query(half).head] * kLog2E;
      softmax.total[half] = lane_index() % 4 == 0 ? 1 : 0;
    }
  }
#pragma unroll 1
  for (int first = begin; first < end; first += kRows) {
    wait_for_tiles();
    if (first > begin) fill_from(values, key_rows + to_values, first);
    key_rows = find_keys(first + kRows);
    Accumulator<kRows> scores;
    if (has_queries)
      warp_matmul<kWidth, Major::k, Major::k>(scores, queries.from(warp_index() * kWarpRows), keys);

    wait_for_tiles();
    if (key_rows) fill_from(keys, key_rows, first + kRows);
    if (!has_queries) continue;
    scores.each([&](int, int, float& score) { score *= batch.op.scale * kLog2E; });
    if (!batch.is_interior(first_position, end_seen - 1, first, kRows)) {
      const int positions[2] = {past + own_query(0).token - first, past + own_query(1).token - first};
      scores.each([&](int half, int col, float& score) {
        if (!batch.sees(positions[half], col)) score = -INFINITY;
      });
    }
    softmax.update(scores, result);
    if (Shape::kGeneral && batch.op.dropout)
      scores.each(
          [&](int half, int col, float& score) { score *= dropout_factor(masks[half], first + col); });
    Shape::multiply_scores(result, scores, values, next);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = warp_reduce<Sum, 4>(softmax.total[half]);
    const auto q = own_query(half);
    if (!q.exists) continue;
    const int64_t row = blockIdx.z * rows + q.row;
    if (logsumexps && lane_index() % 4 == 0)
      *logsumexps.at(row, q.head) = softmax.maximum[half] / kLog2E + logf(sum);
    if (!parts) {
      result.store_row(half, y.at(row, q.head * batch.width), batch.width, 1 / sum);
    } else if (sum != 0) {
      result.store_row(half, parts.at(row, q.head * batch.width), batch.width, 1 / sum);
    }
  }
}

// A block for each query, and a lane for each split. Splits without keys wrote no part, and have weight 0.
template <class T>
__global__ void combine_splits_kernel(View<float> parts, View<float> logsumexps, int splits, int width,
                                      View<T> y) {
  pdl_release_and_wait();
  const int64_t row = blockIdx.x, rows = gridDim.x, col = blockIdx.y * width + thread_index();
  const float logsumexp =
      lane_index() < splits ? *logsumexps.at(lane_index() * rows + row, blockIdx.y) : -INFINITY;
  const float own_weight = expf(logsumexp - warp_reduce<Max>(logsumexp));
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    const float weight = __shfl_sync(kAllLanes, own_weight, split);
    sum += weight * (weight != 0 && thread_index() < width ? *parts.at(split * rows + row, col) : 0);
  }
  sum /= warp_reduce(own_weight);
  if (thread_index() < width) *y.at(row, col) = narrow<T>(sum);
}

// The rows of `packs` are the key and value heads of all tokens.
template <class T>
__global__ void write_cache_kernel(Packs packs, uint32_t heads, View<T> keys_and_values,
                                   PagedKvCache<T> cache) {
  pdl_release();
  const Packs::Position p = packs.mine();
  const int row = static_cast<int>(static_cast<uint32_t>(p.row) / heads),
            head = static_cast<int>(p.row - row * heads);
  T* slot = p.count > 0 ? cache.slot_of_row(row) : nullptr;
  pdl_wait();
  if (!slot) return;
  store(cache.head(slot, head) + p.col, p.count,
        load(keys_and_values.at(row, head * packs.cols + p.col), p.count));
}

__global__ void ragged_layout_kernel(AttentionShape shape, View<int32_t> offsets, int live,
                                     RaggedLayout layout) {
  for (int s = thread_index(); s <= shape.sequences; s += thread_count()) {
    const int32_t start = offsets[min(s, live)];
    if (s < shape.sequences) layout.lengths[s] = offsets[min(s + 1, live)] - start;
    layout.qkv_starts[s] = start * shape.qkv_stride;
    layout.y_starts[s] = start * shape.y_stride;
    layout.logsumexp_starts[s] = start * shape.query_heads;
    if (layout.dense_starts) layout.dense_starts[s] = start * shape.key_heads * shape.width;
  }
}

template <class Shape>
Grid forward_grid(const AttentionOp& op, const Tensor& qkv, const Tensor& offsets) {
  return {.x = tile_count(qkv, offsets, op.heads.group(), Shape::kRows),
          .y = op.heads.key_value,
          .threads = Shape::kThreads,
          .shared_bytes = kForwardBytes<Shape>,
          .pdl = true};
}

}  // namespace

void write_ragged_layout(const AttentionShape& shape, const Tensor& offsets, const RaggedLayout& layout,
                         Context& c) {
  launch(c, ragged_layout_kernel, {}, shape, offsets, offsets.rows - 1, layout);
}

int64_t workspace(const AttentionOp& op, const Args<AttentionOp>& t, const Context& c) {
  return c.attention_plans->workspace(op, t, c);
}

void run(const AttentionOp& op, const Args<AttentionOp>& t, Context& c) {
  if (t.qkv.rows == 0 || (!t.sinks && c.attention_plans->run(op, t, c))) return;
  if (op.heads.width > kWidestTiledHead) {
    return with_type(t.qkv.dtype, [&]<class T>(T) {
      launch(c, wide_attention_kernel<T>, wide_grid(op, t.y.rows, op.heads.query),
             {op, t.qkv, t.offsets, t.prompts}, t.y, t.logsumexp, t.sinks);
    });
  }
  with_tiling(t.qkv.dtype, op, t.prompts, [&]<class Shape>(Shape) {
    launch(c, attention_kernel<Shape>, forward_grid<Shape>(op, t.qkv, t.offsets),
           {op, t.qkv, t.offsets, t.prompts, t.row_keys}, {}, t.qkv.rows, t.y, {}, t.logsumexp, t.sinks);
  });
}

void paged_attention(const AttentionOp& op, const Args<CachedAttentionOp>& t, Context& c) {
  if (t.qkv.rows == 0) return;
  if (op.heads.width > kWidestTiledHead) {
    return with_type(t.qkv.dtype, [&]<class T>(T) {
      launch(c, wide_attention_kernel<T>, wide_grid(op, t.y.rows, op.heads.query),
             {op, t.qkv, t.offsets, {}, {op.heads, t}}, t.y, {}, t.sinks);
    });
  }
  with_tiling(t.qkv.dtype, op, {}, [&]<class Shape>(Shape) {
    using T = typename Shape::T;
    Grid grid = forward_grid<Shape>(op, t.qkv, t.offsets);
    // Few queries cannot saturate memory bandwidth, so their keys are split until each SM has two blocks.
    // Half the scratch holds the partial outputs, and the rest their logsumexps.
    const int64_t max_splits =
        std::min({int64_t{kWarp}, ceil_div(c.launch.limits.sequence_length, Shape::kRows),
                  Context::kScratchBytes / (8 * t.y.size())});
    grid.z = std::max<int64_t>(std::min(2 * c.device.sm_count / (grid.x * grid.y), max_splits), 1);
    BumpAllocator allocator(c.scratch);
    const Tensor parts = grid.z > 1 ? allocator.take(grid.z * t.y.rows, t.y.cols) : Tensor{};
    const Tensor logsumexps = grid.z > 1 ? allocator.take(grid.z * t.y.rows, op.heads.query) : Tensor{};
    launch(c, attention_kernel<Shape>, grid, {op, t.qkv, t.offsets, {}, {}}, {op.heads, t}, t.y.rows, t.y,
           parts, logsumexps, t.sinks);
    if (!parts) return;
    launch(c, combine_splits_kernel<T>,
           Grid{.x = t.y.rows, .y = op.heads.query, .threads = Shape::kWidth}.with_pdl(), parts, logsumexps,
           grid.z, op.heads.width, t.y);
  });
}

void run(const CachedAttentionOp& cached, const Args<CachedAttentionOp>& t, Context& c) {
  if (cached.is_int8) return int8_cached_attention(cached, t, c);
  const Heads& heads = cached.attention.heads;
  const Packs packs(cached.reads_only() ? 0 : t.qkv.rows * 2 * heads.key_value, heads.width);
  with_type(t.qkv.dtype, [&]<class T>(T) {
    launch(c, write_cache_kernel<T>, packs.grid().with_pdl(), packs, 2 * heads.key_value,
           t.qkv.col_range(heads.key_column(0), 2 * heads.key_value_width()), {heads, t});
  });
  paged_attention(cached.attention, t, c);
}

}  // namespace lathe::cuda
