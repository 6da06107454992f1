#include "backends/cuda/ops/attention/attention.cuh"
#include "backends/cuda/ops/attention/attention_plans.h"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// Flash attention's forward pass. A block runs an online softmax for a tile of queries over one split of
// their keys, which come from the paged KV cache if there is one. With one split it writes y. With more
// (split-KV, as in Flash-Decoding), split z writes `parts` and `logsumexps` in its own range of `rows` rows.
// An SM's registers hold three blocks, or one beside two of a matvec.
template <class Shape, class T = typename Shape::T>
__global__ void __launch_bounds__(Shape::kThreads, 3)
    attention_kernel(const __grid_constant__ VarlenBatch<T> batch, PagedKvCache<T> cache, int64_t rows,
                     View<T> y, View<float> parts, View<float> logsumexps) {
  constexpr int kRows = Shape::kRows, kWidth = Shape::kWidth;
  pdl_release();
  std::byte* next = shared_memory();
  const auto queries = Shape::Vectors::take(next, kRows), keys = Shape::Vectors::take(next, kRows),
             values = Shape::Vectors::take(next, kRows);
  const int warp_row = warp_index() * kWarpRows;
  const auto weights = Shape::Scores::take(next, kRows).from(warp_row);

  // A sequence's last tiles see the most keys, so they start first.
  const auto location = batch.locate(static_cast<int>(gridDim.x - 1 - blockIdx.x), batch.group, kRows);
  const int query_count = location.length * batch.group;
  if (location.first >= query_count) return pdl_wait();
  const int past = cache.memory ? cache.positions[location.first_row] : 0;
  const int first_seen = static_cast<int>(batch.op.first_key(past + location.first / batch.group));
  const int end_seen = past + (min(location.first + kRows, query_count) - 1) / batch.group + 1;
  const int first_tile = first_seen / kRows, splits = static_cast<int>(gridDim.z);
  const int split_keys = ((end_seen + kRows - 1) / kRows - first_tile + splits - 1) / splits * kRows;
  const int begin = first_tile * kRows + static_cast<int>(blockIdx.z) * split_keys,
            end = min(begin + split_keys, end_seen);

  const auto find_keys = [&](int first) -> const T* {
    if (first >= end) return nullptr;
    return cache.memory ? cache.head(cache.slot(location.sequence, first), blockIdx.y)
                        : batch.keys(location, first);
  };
  const int64_t stride = cache.memory ? batch.width : batch.qkv.stride;
  const int64_t to_values = batch.op.heads.key_value_width() * (cache.memory ? kPageTokens : 1);
  const T* key_rows = find_keys(begin);
  const typename VarlenBatch<T>::Query mine[2] = {
      batch.query(location, location.first + warp_row + Accumulator<kRows>::row(0)),
      batch.query(location, location.first + warp_row + Accumulator<kRows>::row(1))};
  pdl_wait();

  const DropoutMask masks[2] = {batch.mask(mine[0]), batch.mask(mine[1])};
  Accumulator<kWidth> result;
  float running_max[2] = {-INFINITY, -INFINITY}, total[2] = {};  // maxima in base 2; totals of this lane
  if (begin < end) queries.fill(kRows, 0, batch.width, batch.queries(batch.qkv, location, location.first));
  for (int first = begin; first < end; first += kRows) {
    __syncthreads();
    keys.fill(kRows, 0, batch.width, batch.rows(key_rows, stride, first_seen - first, end - first));
    values.fill(kRows, 0, batch.width,
                batch.rows(key_rows + to_values, stride, first_seen - first, end - first));
    key_rows = find_keys(first + kRows);
    wait_for_tiles();
    if (location.first + warp_row >= query_count) continue;

    Accumulator<kRows> scores;
    warp_matmul<kWidth, Major::k, Major::k>(scores, queries.from(warp_row), keys);
    float new_max[2] = {running_max[0], running_max[1]}, base[2], correction[2];
    scores.each([&](int half, int col, float& score) {
      score =
          batch.sees(past + mine[half].token, first + col) ? score * (batch.op.scale * kLog2E) : -INFINITY;
      new_max[half] = fmaxf(new_max[half], score);
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      new_max[half] = warp_reduce<Max, 4>(new_max[half]);
      base[half] = new_max[half] == -INFINITY ? 0 : new_max[half];  // a query that has seen no key yet
      correction[half] = exp2f(running_max[half] - base[half]);
      total[half] *= correction[half];
      running_max[half] = new_max[half];
    }
    scores.each([&](int half, int, float& score) { total[half] += score = exp2f(score - base[half]); });
    if (batch.op.dropout)
      scores.each(
          [&](int half, int col, float& score) { score *= dropout_factor(masks[half], first + col); });
    result.each([&](int half, int, float& sum) { sum *= correction[half]; });
    scores.stage(weights);
    warp_matmul<kRows, Major::k, Major::mn>(result, weights, values);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = warp_reduce<Sum, 4>(total[half]);
    const auto& q = mine[half];
    if (!q.exists) continue;
    const int64_t row = blockIdx.z * rows + q.row;
    if (logsumexps && lane_index() % 4 == 0)
      *logsumexps.at(row, q.head) = running_max[half] / kLog2E + logf(sum);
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
          .shared_bytes = Shape::Vectors::bytes(3 * Shape::kRows) + Shape::Scores::bytes(Shape::kRows),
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
  if (t.qkv.rows == 0 || c.attention_plans->run(op, t, c)) return;
  with_tiling(t.qkv.dtype, op.heads.width, [&]<class Shape>(Shape) {
    launch(c, attention_kernel<Shape>, forward_grid<Shape>(op, t.qkv, t.offsets),
           {op, t.qkv, t.offsets, t.row_keys}, {}, t.qkv.rows, t.y, {}, t.logsumexp);
  });
}

void paged_attention(const AttentionOp& op, const Args<CachedAttentionOp>& t, Context& c) {
  if (t.qkv.rows == 0) return;
  with_tiling(t.qkv.dtype, op.heads.width, [&]<class Shape>(Shape) {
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
    launch(c, attention_kernel<Shape>, grid, {op, t.qkv, t.offsets, {}}, {op.heads, t}, t.y.rows, t.y, parts,
           logsumexps);
    if (!parts) return;
    launch(c, combine_splits_kernel<T>,
           Grid{.x = t.y.rows, .y = op.heads.query, .threads = Shape::kWidth}.with_pdl(), parts, logsumexps,
           grid.z, op.heads.width, t.y);
  });
}

void run(const CachedAttentionOp& cached, const Args<CachedAttentionOp>& t, Context& c) {
  const Heads& heads = cached.attention.heads;
  const Packs packs(t.qkv.rows * 2 * heads.key_value, heads.width);
  with_type(t.qkv.dtype, [&]<class T>(T) {
    launch(c, write_cache_kernel<T>, packs.grid().with_pdl(), packs, 2 * heads.key_value,
           t.qkv.col_range(heads.key_column(0), 2 * heads.key_value_width()), {heads, t});
  });
  paged_attention(cached.attention, t, c);
}

}  // namespace lathe::cuda
