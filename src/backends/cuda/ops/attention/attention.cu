#include "backends/cuda/ops/attention/attention.cuh"
#include "backends/cuda/ops/attention/attention_plans.h"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// A block takes a tile of queries over a share of their keys, which come from the cache if there is one. With
// one share it writes y. With more, share z writes `parts` and `logsumexps` in its own run of `rows` rows.
// Three blocks fit a processor's registers, and so does one beside the two of a matrix-vector product.
template <class Shape, class T = typename Shape::T>
__global__ void __launch_bounds__(Shape::kThreads, 3)
    attention_kernel(const __grid_constant__ Packed<T> batch, Cache<T> cache, int64_t rows, View<T> y,
                     View<float> parts, View<float> logsumexps) {
  constexpr int kRows = Shape::kRows, kWidth = Shape::kWidth;
  release_next_kernel();
  std::byte* next = shared_memory();
  const auto queries = Shape::Vectors::take(next, kRows), keys = Shape::Vectors::take(next, kRows),
             values = Shape::Vectors::take(next, kRows);
  const int warp_row = warp_index() * kWarpRows;
  const auto weights = Shape::Scores::take(next, kRows).from(warp_row);

  // A sequence's last tiles see the most keys, so they start first.
  const auto place = batch.locate(static_cast<int>(gridDim.x - 1 - blockIdx.x), batch.group, kRows);
  const int query_count = place.length * batch.group;
  if (place.first >= query_count) return await_earlier_kernels();
  const int past = cache.memory ? cache.positions[place.first_row] : 0;
  const int first_seen = static_cast<int>(batch.op.first_key(past + place.first / batch.group));
  const int end_seen = past + (min(place.first + kRows, query_count) - 1) / batch.group + 1;
  const int first_tile = first_seen / kRows, shares = static_cast<int>(gridDim.z);
  const int share = ((end_seen + kRows - 1) / kRows - first_tile + shares - 1) / shares * kRows;
  const int begin = first_tile * kRows + static_cast<int>(blockIdx.z) * share,
            end = min(begin + share, end_seen);

  const auto find_keys = [&](int first) -> const T* {
    if (first >= end) return nullptr;
    return cache.memory ? cache.head(cache.slot(place.sequence, first), blockIdx.y)
                        : batch.keys(place, first);
  };
  const int64_t stride = cache.memory ? batch.width : batch.qkv.stride;
  const int64_t to_values = batch.op.heads.key_value_width() * (cache.memory ? kPageTokens : 1);
  const T* key_rows = find_keys(begin);
  const typename Packed<T>::Query mine[2] = {
      batch.query(place, place.first + warp_row + Sums<kRows>::row(0)),
      batch.query(place, place.first + warp_row + Sums<kRows>::row(1))};
  await_earlier_kernels();

  const DropoutMask masks[2] = {batch.mask(mine[0]), batch.mask(mine[1])};
  Sums<kWidth> result;
  float peak[2] = {-INFINITY, -INFINITY},
        total[2] = {};  // peaks are in powers of two; totals are this lane's
  if (begin < end) queries.fill(kRows, 0, batch.width, batch.queries(batch.qkv, place, place.first));
  for (int first = begin; first < end; first += kRows) {
    __syncthreads();
    keys.fill(kRows, 0, batch.width, batch.rows(key_rows, stride, first_seen - first, end - first));
    values.fill(kRows, 0, batch.width,
                batch.rows(key_rows + to_values, stride, first_seen - first, end - first));
    key_rows = find_keys(first + kRows);
    await_tiles();
    if (place.first + warp_row >= query_count) continue;

    Sums<kRows> scores;
    multiply<kWidth, Depth::along_rows, Depth::along_rows>(scores, queries.from(warp_row), keys);
    float highest[2] = {peak[0], peak[1]}, base[2], shrink[2];
    scores.each([&](int half, int col, float& score) {
      score =
          batch.sees(past + mine[half].token, first + col) ? score * (batch.op.scale * kLog2E) : -INFINITY;
      highest[half] = fmaxf(highest[half], score);
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      highest[half] = warp_reduce<Largest, 4>(highest[half]);
      base[half] = highest[half] == -INFINITY ? 0 : highest[half];  // a query that has seen no key yet
      shrink[half] = exp2f(peak[half] - base[half]);
      total[half] *= shrink[half];
      peak[half] = highest[half];
    }
    scores.each([&](int half, int, float& score) { total[half] += score = exp2f(score - base[half]); });
    if (batch.op.dropout)
      scores.each(
          [&](int half, int col, float& score) { score *= dropout_factor(masks[half], first + col); });
    result.each([&](int half, int, float& sum) { sum *= shrink[half]; });
    scores.stage(weights);
    multiply<kRows, Depth::along_rows, Depth::down_columns>(result, weights, values);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = warp_reduce<Plus, 4>(total[half]);
    const auto& q = mine[half];
    if (!q.exists) continue;
    const int64_t row = blockIdx.z * rows + q.row;
    if (logsumexps && lane_index() % 4 == 0) *logsumexps.at(row, q.head) = peak[half] / kLog2E + logf(sum);
    if (!parts) {
      result.store_row(half, y.at(row, q.head * batch.width), batch.width, 1 / sum);
    } else if (sum != 0) {
      result.store_row(half, parts.at(row, q.head * batch.width), batch.width, 1 / sum);
    }
  }
}

// A block for each query, and a lane for each share. Shares without keys wrote no part, and weigh nothing.
template <class T>
__global__ void join_shares_kernel(View<float> parts, View<float> logsumexps, int shares, int width,
                                   View<T> y) {
  take_turn();
  const int64_t row = blockIdx.x, rows = gridDim.x, col = blockIdx.y * width + thread_index();
  const float logsumexp =
      lane_index() < shares ? *logsumexps.at(lane_index() * rows + row, blockIdx.y) : -INFINITY;
  const float own_weight = expf(logsumexp - warp_reduce<Largest>(logsumexp));
  float sum = 0;
#pragma unroll 8
  for (int share = 0; share < shares; ++share) {
    const float weight = __shfl_sync(kAllLanes, own_weight, share);
    sum += weight * (weight != 0 && thread_index() < width ? *parts.at(share * rows + row, col) : 0);
  }
  sum /= warp_reduce(own_weight);
  if (thread_index() < width) *y.at(row, col) = narrow<T>(sum);
}

// The rows of `packs` are the key and value heads of all tokens.
template <class T>
__global__ void write_cache_kernel(Packs packs, uint32_t heads, View<T> keys_and_values, Cache<T> cache) {
  release_next_kernel();
  const Packs::Place p = packs.mine();
  const int row = static_cast<int>(static_cast<uint32_t>(p.row) / heads),
            head = static_cast<int>(p.row - row * heads);
  T* slot = p.count > 0 ? cache.slot_of_row(row) : nullptr;
  await_earlier_kernels();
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
  }
}

template <class Shape>
Grid forward_grid(const AttentionOp& op, const Tensor& qkv, const Tensor& offsets) {
  return {.x = tile_count(qkv, offsets, op.heads.group(), Shape::kRows),
          .y = op.heads.key_value,
          .threads = Shape::kThreads,
          .shared_bytes = Shape::Vectors::bytes(3 * Shape::kRows) + Shape::Scores::bytes(Shape::kRows),
          .awaits = true};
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

void attend_over_cache(const AttentionOp& op, const Args<CachedAttentionOp>& t, Context& c) {
  if (t.qkv.rows == 0) return;
  with_tiling(t.qkv.dtype, op.heads.width, [&]<class Shape>(Shape) {
    using T = typename Shape::T;
    Grid grid = forward_grid<Shape>(op, t.qkv, t.offsets);
    // Few queries cannot keep memory busy, so their keys are split until each processor has two blocks. Half
    // the scratch holds the parts, and the rest their logarithms.
    const int64_t most = std::min({int64_t{kWarp}, ceil_div(c.launch.limits.sequence_length, Shape::kRows),
                                   Context::kScratchBytes / (8 * t.y.size())});
    grid.z = std::max<int64_t>(std::min(2 * c.device.processors / (grid.x * grid.y), most), 1);
    BumpAllocator allocator(c.scratch);
    const Tensor parts = grid.z > 1 ? allocator.take(grid.z * t.y.rows, t.y.cols) : Tensor{};
    const Tensor logsumexps = grid.z > 1 ? allocator.take(grid.z * t.y.rows, op.heads.query) : Tensor{};
    launch(c, attention_kernel<Shape>, grid, {op, t.qkv, t.offsets, {}}, {op.heads, t}, t.y.rows, t.y, parts,
           logsumexps);
    if (!parts) return;
    launch(c, join_shares_kernel<T>,
           Grid{.x = t.y.rows, .y = op.heads.query, .threads = Shape::kWidth}.awaiting(), parts, logsumexps,
           grid.z, op.heads.width, t.y);
  });
}

void run(const CachedAttentionOp& cached, const Args<CachedAttentionOp>& t, Context& c) {
  const Heads& heads = cached.attention.heads;
  const Packs packs(t.qkv.rows * 2 * heads.key_value, heads.width);
  with_type(t.qkv.dtype, [&]<class T>(T) {
    launch(c, write_cache_kernel<T>, packs.grid().awaiting(), packs, 2 * heads.key_value,
           t.qkv.col_range(heads.key_column(0), 2 * heads.key_value_width()), {heads, t});
  });
  attend_over_cache(cached.attention, t, c);
}

}  // namespace lathe::cuda
