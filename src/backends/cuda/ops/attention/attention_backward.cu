// Flash attention's backward pass, as one kernel for dQ and one for dK and dV. Both recompute the scores. In
// return no sum is shared between blocks, so the result is deterministic.
#include "backends/cuda/ops/attention/attention.cuh"
#include "backends/cuda/ops/attention/attention_plans.h"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

template <class Shape>
struct BackwardTiles {
  static constexpr int kBytes = Shape::Vectors::bytes(4 * Shape::kRows) + Shape::Scores::bytes(Shape::kRows);

  typename Shape::Vectors queries, upstream, keys, values;
  typename Shape::Scores staged;  // this warp's rows

  __device__ explicit BackwardTiles(std::byte* next)
      : queries(Shape::Vectors::take(next, Shape::kRows)),
        upstream(Shape::Vectors::take(next, Shape::kRows)),
        keys(Shape::Vectors::take(next, Shape::kRows)),
        values(Shape::Vectors::take(next, Shape::kRows)),
        staged(Shape::Scores::take(next, Shape::kRows).from(warp_index() * kWarpRows)) {}

  using Batch = VarlenBatch<typename Shape::T>;

  __device__ void fill_queries(const Batch& batch, const typename Batch::TileLocation& location, int first,
                               View<typename Shape::T> dy) const {
    queries.fill(Shape::kRows, 0, batch.width, batch.queries(batch.qkv, location, first));
    upstream.fill(Shape::kRows, 0, batch.width, batch.queries(dy, location, first));
  }

  __device__ void fill_keys(const Batch& batch, const typename Batch::TileLocation& location,
                            int first) const {
    const auto* key_rows = batch.keys(location, first);
    const int live = location.length - first;
    keys.fill(Shape::kRows, 0, batch.width, batch.rows(key_rows, batch.qkv.stride, 0, live));
    values.fill(Shape::kRows, 0, batch.width,
                batch.rows(key_rows + batch.op.heads.key_value_width(), batch.qkv.stride, 0, live));
  }
};

// What the gradient of a score needs to know about its query.
struct QueryState {
  int position;     // -1 if there is no such query, which then sees nothing
  float logsumexp;  // in base 2
  float delta;      // dy . y: the mean of the weights' gradients under the softmax
  uint32_t mask_stream;
};

// Turns a score into its weight after dropout, and the weight's gradient into the score's.
template <class T>
__device__ void softmax_backward(const VarlenBatch<T>& batch, const QueryState& q, DropoutMask mask, int key,
                                 float& score, float& gradient) {
  const float weight =
      batch.sees(q.position, key) ? exp2f(score * (batch.op.scale * kLog2E) - q.logsumexp) : 0;
  mask.stream = q.mask_stream;
  const float factor = batch.op.dropout ? dropout_factor(mask, key) : 1;
  gradient = weight * (factor * gradient - q.delta);
  score = weight * factor;
}

// It also fills `delta`, for the kernel that follows.
template <class Shape, class T = typename Shape::T>
__global__ void __launch_bounds__(Shape::kThreads)
    query_gradient_kernel(const __grid_constant__ VarlenBatch<T> batch, View<T> y, View<float> logsumexps,
                          View<T> dy, View<float> delta, View<T> d_qkv) {
  constexpr int kRows = Shape::kRows, kWidth = Shape::kWidth;
  const BackwardTiles<Shape> tiles(shared_memory());
  const auto location = batch.locate(static_cast<int>(gridDim.x - 1 - blockIdx.x), batch.group, kRows);
  const int query_count = location.length * batch.group, warp_row = warp_index() * kWarpRows;
  if (location.first >= query_count) return;
  tiles.fill_queries(batch, location, location.first, dy);

  QueryState states[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto q = batch.query(location, location.first + warp_row + Accumulator<kRows>::row(half));
    float sum = 0;
#pragma unroll 1
    for (int j = lane_index() % 4 * kPack; j < batch.width && q.exists; j += 4 * kPack) {
      const int col = q.head * batch.width + j;
      const Floats a = load(y.at(q.row, col), batch.width - j), b = load(dy.at(q.row, col), batch.width - j);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum += a[i] * b[i];
    }
    sum = warp_reduce<Sum, 4>(sum);
    states[half] = {-1, 0, 0, 0};
    if (!q.exists) continue;
    states[half] = {q.token, *logsumexps.at(q.row, q.head) * kLog2E, sum, batch.mask(q).stream};
    if (lane_index() % 4 == 0) *delta.at(q.row, q.head) = sum;
  }

  const DropoutMask mask = batch.op.dropout.mask(0);
  const int end = (min(location.first + kRows, query_count) - 1) / batch.group + 1;
  Accumulator<kWidth> d_queries;
  for (int first = static_cast<int>(batch.op.first_key(location.first / batch.group)); first < end;
       first += kRows) {
    __syncthreads();
    tiles.fill_keys(batch, location, first);
    wait_for_tiles();
    Accumulator<kRows> scores, gradients;
    warp_matmul<kWidth, Major::k, Major::k>(scores, tiles.queries.from(warp_row), tiles.keys);
    warp_matmul<kWidth, Major::k, Major::k>(gradients, tiles.upstream.from(warp_row), tiles.values);
    scores.each_with(gradients, [&](int half, int col, float& score, float& gradient) {
      softmax_backward(batch, states[half], mask, first + col, score, gradient);
    });
    gradients.stage(tiles.staged);
    warp_matmul<kRows, Major::k, Major::mn>(d_queries, tiles.staged, tiles.keys);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto q = batch.query(location, location.first + warp_row + Accumulator<kRows>::row(half));
    if (q.exists)
      d_queries.store_row(half, d_qkv.at(q.row, q.head * batch.width), batch.width, batch.op.scale);
  }
}

// Here the scores are transposed: a row for each key.
template <class Shape, class T = typename Shape::T>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    key_gradient_kernel(const __grid_constant__ VarlenBatch<T> batch, View<float> logsumexps, View<T> dy,
                        View<float> delta, View<T> d_qkv) {
  constexpr int kRows = Shape::kRows, kWidth = Shape::kWidth;
  __shared__ QueryState states[kRows];
  const BackwardTiles<Shape> tiles(shared_memory());
  const auto location = batch.locate(static_cast<int>(blockIdx.x), 1, kRows);
  if (location.first >= location.length) return;
  tiles.fill_keys(batch, location, location.first);

  const int warp_row = warp_index() * kWarpRows;
  const int64_t reach = batch.op.window > 0 ? location.first + kRows - 1 + batch.op.window : location.length;
  const int end = static_cast<int>(reach < location.length ? reach : location.length) * batch.group;
  const DropoutMask mask = batch.op.dropout.mask(0);
  Accumulator<kWidth> d_keys, d_values;
  for (int first = location.first * batch.group; first < end; first += kRows) {
    __syncthreads();
    tiles.fill_queries(batch, location, first, dy);
    if (thread_index() < kRows) {
      const auto q = batch.query(location, first + thread_index());
      states[thread_index()] = q.exists ? QueryState{q.token, *logsumexps.at(q.row, q.head) * kLog2E,
                                                     *delta.at(q.row, q.head), batch.mask(q).stream}
                                        : QueryState{-1, 0, 0, 0};
    }
    wait_for_tiles();
    Accumulator<kRows> scores, gradients;
    warp_matmul<kWidth, Major::k, Major::k>(scores, tiles.keys.from(warp_row), tiles.queries);
    warp_matmul<kWidth, Major::k, Major::k>(gradients, tiles.values.from(warp_row), tiles.upstream);
    scores.each_with(gradients, [&](int half, int col, float& score, float& gradient) {
      softmax_backward(batch, states[col], mask, location.first + warp_row + Accumulator<kRows>::row(half),
                       score, gradient);
    });
    scores.stage(tiles.staged);
    warp_matmul<kRows, Major::k, Major::mn>(d_values, tiles.staged, tiles.upstream);
    gradients.stage(tiles.staged);
    warp_matmul<kRows, Major::k, Major::mn>(d_keys, tiles.staged, tiles.queries);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int key = location.first + warp_row + Accumulator<kRows>::row(half);
    if (key >= location.length) continue;
    T* to = d_qkv.at(location.first_row + key, batch.op.heads.key_column(blockIdx.y));
    d_keys.store_row(half, to, batch.width, batch.op.scale);
    d_values.store_row(half, to + batch.op.heads.key_value_width(), batch.width);
  }
}

}  // namespace

int64_t workspace(const AttentionBackwardOp& op, const Args<AttentionBackwardOp>& t, const Context& c) {
  return std::max(4 * t.logsumexp.size(), c.attention_plans->workspace(op, t, c));
}

void run(const AttentionBackwardOp& backward, const Args<AttentionBackwardOp>& t, Context& c) {
  if (t.qkv.rows == 0 || c.attention_plans->run(backward, t, c)) return;
  const AttentionOp& op = backward.forward;
  const Tensor delta = Tensor::dense(c.launch.workspace, t.logsumexp.rows, t.logsumexp.cols);
  with_tiling(t.qkv.dtype, op.heads.width, [&]<class Shape>(Shape) {
    const VarlenBatch<typename Shape::T> batch(op, t.qkv, t.offsets, t.row_keys);
    Grid grid{.x = tile_count(t.qkv, t.offsets, op.heads.group(), Shape::kRows),
              .y = op.heads.key_value,
              .threads = Shape::kThreads,
              .shared_bytes = BackwardTiles<Shape>::kBytes};
    launch(c, query_gradient_kernel<Shape>, grid, batch, t.y, t.logsumexp, t.dy, delta, t.d_qkv);
    grid.x = tile_count(t.qkv, t.offsets, 1, Shape::kRows);
    launch(c, key_gradient_kernel<Shape>, grid, batch, t.logsumexp, t.dy, delta, t.d_qkv);
  });
}

}  // namespace lathe::cuda
