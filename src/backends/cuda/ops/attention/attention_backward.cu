// Flash attention's backward pass, as one kernel for dQ and one for dK and dV. Both recompute the scores. In
// return no sum is shared between blocks, so the result is deterministic.
#include "backends/cuda/ops/attention/attention.cuh"
#include "backends/cuda/ops/attention/attention_plans.h"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// The dQ kernel keeps its queries and their rows of dy in registers, if they fit.
template <class Shape>
constexpr bool kQueriesInRegisters = Shape::kTensorCores&& Shape::kWidth <= 128;
template <class Shape>
constexpr int kQueryGradientBytes =
    Shape::Vectors::bytes((kQueriesInRegisters<Shape> ? 2 : 4) * Shape::kRows) + Shape::kStagingBytes;
template <class Shape>
constexpr int kKeyGradientBytes = Shape::Vectors::bytes(4 * Shape::kRows) + Shape::kStagingBytes;
// The registers hold this many columns of both dK and dV. Wider heads take two blocks.
template <class Shape>
constexpr int kKeyGradientCols = std::min(Shape::kWidth, 128);

// What the gradient of a score needs to know about its query. A query that does not exist has zeros here and
// in its rows of the tiles, so it adds nothing to any sum and needs no mask.
struct QueryState {
  float logsumexp;  // in base 2
  float delta;      // dy . y: the mean of the weights' gradients under the softmax
  uint32_t mask_stream;
};

// Turns the logarithm of a weight into the weight after dropout, and the weight's gradient into the score's.
template <bool kGeneral>
__device__ void softmax_backward(const QueryState& q, DropoutMask mask, int key, float& score,
                                 float& gradient) {
  mask.stream = q.mask_stream;
  const float weight = exp2_flushed(score), factor = kGeneral ? dropout_factor(mask, key) : 1;
  gradient = weight * (factor * gradient - q.delta);
  score = weight * factor;
}

// This warp's rows of a tile, as the left operand of warp_matmul().
template <class Shape>
__device__ auto warp_queries(typename Shape::Vectors tile) {
  if constexpr (kQueriesInRegisters<Shape>) {
    return Fragments<typename Shape::T, Shape::kWidth>(tile.from(warp_index() * kWarpRows));
  } else {
    return tile.from(warp_index() * kWarpRows);
  }
}

// It also fills `delta`, for the kernel that follows. Left to choose, nvcc would spill in the general one.
template <class Shape, class T = typename Shape::T>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kGeneral ? 1 : 0)
    query_gradient_kernel(const __grid_constant__ VarlenBatch<T> batch, View<T> y, View<float> logsumexps,
                          View<T> dy, View<float> delta, View<T> d_qkv) {
  constexpr int kRows = Shape::kRows, kWidth = Shape::kWidth;
  static_assert(kQueryGradientBytes<Shape> <=
                (kQueriesInRegisters<Shape> ? kSharedBytesOfTwoBlocks : kSharedBytesOfOneBlock));
  std::byte* next = shared_memory();
  const auto keys = Shape::Vectors::take(next, kRows), values = Shape::Vectors::take(next, kRows);
  // Rows that go on to registers only pass through a tile, so they borrow one.
  const auto query_tile = kQueriesInRegisters<Shape> ? keys : Shape::Vectors::take(next, kRows);
  const auto upstream_tile = kQueriesInRegisters<Shape> ? values : Shape::Vectors::take(next, kRows);
  const auto location =
      batch.template locate<Shape>(static_cast<int>(gridDim.x - 1 - blockIdx.x), batch.group);
  const int query_count = location.length * batch.group;
  if (location.first >= query_count) return;
  Shape::fill(query_tile, batch.queries(batch.qkv, location, location.first), batch.width);
  Shape::fill(upstream_tile, batch.queries(dy, location, location.first), batch.width);

  const auto own_query = [&](int half) {
    return batch.query(location, location.first + warp_index() * kWarpRows + Accumulator<kRows>::row(half));
  };
  QueryState states[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto q = own_query(half);
    float sum = 0;
#pragma unroll 1
    for (int j = lane_index() % 4 * kPack; j < batch.width && q.exists; j += 4 * kPack) {
      const int col = q.head * batch.width + j;
      const Floats a = load(y.at(q.row, col), batch.width - j), b = load(dy.at(q.row, col), batch.width - j);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum += a[i] * b[i];
    }
    sum = warp_reduce<Sum, 4>(sum);
    if (!q.exists) continue;
    states[half] = {*logsumexps.at(q.row, q.head) * kLog2E, sum, batch.mask(q).stream};
    if (lane_index() % 4 == 0) *delta.at(q.row, q.head) = sum;
  }

  const int past = location.prompt.length, first_position = past + batch.by_group.divide(location.first);
  const int begin = static_cast<int>(batch.op.first_key(first_position));
  const int end = past + batch.by_group.divide(min(location.first + kRows, query_count) - 1) + 1;
  wait_for_tiles();
  const auto queries = warp_queries<Shape>(query_tile), upstream = warp_queries<Shape>(upstream_tile);
  const auto fill_values = [&](int first) {
    batch.template fill_keys<Shape>(values, batch.values(location, first), location, first);
  };
  __syncthreads();
  fill_values(begin);

  // The keys arrive while the values are multiplied, and the next values while the keys are.
  const DropoutMask mask = batch.op.dropout.mask(0);
  Accumulator<kWidth> d_queries;
#pragma unroll 1
  for (int first = begin; first < end; first += kRows) {
    wait_for_tiles();
    batch.template fill_keys<Shape>(keys, batch.keys(location, first), location, first);
    Accumulator<kRows> scores, gradients;
    warp_matmul<kWidth, Major::k, Major::k>(gradients, upstream, values);

    wait_for_tiles();
    if (first + kRows < end) fill_values(first + kRows);
    warp_matmul<kWidth, Major::k, Major::k>(scores, queries, keys);
    scores.each([&](int half, int, float& score) {
      score = score * (batch.op.scale * kLog2E) - states[half].logsumexp;
    });
    if (!batch.is_interior(first_position, end - 1, first, kRows)) {
      const int positions[2] = {past + own_query(0).token - first, past + own_query(1).token - first};
      scores.each([&](int half, int col, float& score) {
        if (!batch.sees(positions[half], col)) score = -INFINITY;
      });
    }
    scores.each_with(gradients, [&](int half, int col, float& score, float& gradient) {
      softmax_backward<Shape::kGeneral>(states[half], mask, first + col, score, gradient);
    });
    Shape::multiply_scores(d_queries, gradients, keys, next);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto q = own_query(half);
    if (q.exists)
      d_queries.store_row(half, d_qkv.at(q.row, q.head * batch.width), batch.width, batch.op.scale);
  }
}

// Here the scores are transposed: a row for each key. blockIdx.z chooses the columns of dK and dV. A shared
// prompt and its continuations lie in consecutive rows, so the prompt's blocks go through them as one
// sequence. What that needs is kept in shared memory, because the registers are full.
template <class Shape, class T = typename Shape::T>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    key_gradient_kernel(const __grid_constant__ VarlenBatch<T> batch, View<float> logsumexps, View<T> dy,
                        View<float> delta, View<T> d_qkv) {
  constexpr int kRows = Shape::kRows, kWidth = Shape::kWidth, kCols = kKeyGradientCols<Shape>;
  static_assert(kKeyGradientBytes<Shape> <= kSharedBytesOfOneBlock);
  __shared__ QueryState states[kRows];
  // The queries' positions, the keys' sequence, and the length of the prompt that it continues.
  __shared__ int positions[kRows], sequence, past;
  std::byte* next = shared_memory();
  const auto keys = Shape::Vectors::take(next, kRows), values = Shape::Vectors::take(next, kRows),
             queries = Shape::Vectors::take(next, kRows), upstream = Shape::Vectors::take(next, kRows);
  auto location = batch.template locate<Shape>(static_cast<int>(blockIdx.x), 1);
  if (location.first >= location.length) return;
  const int64_t reach = int64_t{location.first} + kRows - 1 + batch.window;
  Shape::fill(keys, batch.keys(location, location.prompt.length + location.first), batch.width);
  Shape::fill(values, batch.values(location, location.prompt.length + location.first), batch.width);
  if constexpr (Shape::kGeneral) {
    if (thread_index() == 0) {
      sequence = location.sequence;
      past = location.prompt.length;
    }
    const int after = end_of_continuations(batch.prompts, location.sequence, batch.sequences);
    location.length =
        reach > location.length ? batch.offsets[after] - location.first_row : static_cast<int>(reach);
  }
  const int begin = location.first * batch.group;
  const int end =
      static_cast<int>(!Shape::kGeneral && reach < location.length ? reach : location.length) * batch.group;
  Shape::fill(upstream, batch.queries(dy, location, begin), batch.width);

  // The queries arrive during the first product, and the next rows of dy during the last.
  const int warp_row = warp_index() * kWarpRows,
            first_col = kCols < kWidth ? static_cast<int>(blockIdx.z) * kCols : 0;
  const int first_key = location.prompt.length + location.first;
  const auto own_key = [&](int half) { return first_key + warp_row + Accumulator<kRows>::row(half); };
  const auto in_own_sequence = [&](int position) { return Shape::kGeneral ? position - past : position; };
  const DropoutMask mask = batch.op.dropout.mask(0);
  Accumulator<kCols> d_keys, d_values;
#pragma unroll 1
  for (int first = begin; first < end; first += kRows) {
    wait_for_tiles();
    Shape::fill(queries, batch.queries(batch.qkv, location, first), batch.width);
    if (Shape::kGeneral && thread_index() < kRows) {
      const auto q = batch.query(location, first + thread_index());
      positions[thread_index()] = past + (q.exists ? batch.position_in(sequence, q.row) : q.token);
    }
    QueryState state{};
    if (const auto q = batch.query(location, first + thread_index()); q.exists && thread_index() < kRows) {
      state = {*logsumexps.at(q.row, q.head) * kLog2E, *delta.at(q.row, q.head),
               Shape::kGeneral ? batch.mask(q).stream : 0};
    }
    Accumulator<kRows> scores, gradients;
    warp_matmul<kWidth, Major::k, Major::k>(gradients, values.from(warp_row), upstream);
    if (thread_index() < kRows) states[thread_index()] = state;

    wait_for_tiles();
    warp_matmul<kWidth, Major::k, Major::k>(scores, keys.from(warp_row), queries);
    scores.each([&](int, int col, float& score) {
      score = score * (batch.op.scale * kLog2E) - states[col].logsumexp;
    });
    const auto position = [&](int col) { return batch.by_group.divide(first + col); };
    // A continuation's true positions are lower than these, but still past its prompt, so it sees no less.
    if (!batch.is_interior(position(0), position(kRows - 1), in_own_sequence(first_key), kRows)) {
      scores.each([&](int half, int col, float& score) {
        if (!batch.sees(Shape::kGeneral ? positions[col] : position(col), own_key(half))) score = -INFINITY;
      });
    }
    scores.each_with(gradients, [&](int half, int col, float& score, float& gradient) {
      softmax_backward<Shape::kGeneral>(states[col], mask, own_key(half), score, gradient);
    });
    Shape::multiply_scores(d_values, scores, upstream.from(0, first_col), next);

    __syncthreads();
    if (first + kRows < end) Shape::fill(upstream, batch.queries(dy, location, first + kRows), batch.width);
    Shape::multiply_scores(d_keys, gradients, queries.from(0, first_col), next);
  }
  // It is looked up again, so that it holds no registers during the loop.
  if constexpr (Shape::kGeneral) location = batch.template locate<Shape>(static_cast<int>(blockIdx.x), 1);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = in_own_sequence(own_key(half));
    if (token >= location.length) continue;
    T* to = d_qkv.at(location.first_row + token, batch.op.heads.key_column(blockIdx.y) + first_col);
    d_keys.store_row(half, to, batch.width - first_col, batch.op.scale);
    d_values.store_row(half, to + batch.op.heads.key_value_width(), batch.width - first_col);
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
  if (op.heads.width > kWidestTiledHead) {
    return with_type(t.qkv.dtype, [&]<class T>(T) {
      const WideAttention<T> wide(op, t.qkv, t.offsets, t.prompts);
      launch(c, wide_query_gradient_kernel<T>, wide_grid(op, t.y.rows, op.heads.query), wide, t.y,
             t.logsumexp, t.dy, delta, t.d_qkv);
      launch(c, wide_key_gradient_kernel<T>, wide_grid(op, t.y.rows, op.heads.key_value), wide, t.logsumexp,
             t.dy, delta, t.d_qkv);
    });
  }
  with_tiling(t.qkv.dtype, op, t.prompts, [&]<class Shape>(Shape) {
    const VarlenBatch<typename Shape::T> batch(op, t.qkv, t.offsets, t.prompts, t.row_keys);
    Grid grid{.x = tile_count(t.qkv, t.offsets, op.heads.group(), Shape::kRows),
              .y = op.heads.key_value,
              .threads = Shape::kThreads,
              .shared_bytes = kQueryGradientBytes<Shape>};
    launch(c, query_gradient_kernel<Shape>, grid, batch, t.y, t.logsumexp, t.dy, delta, t.d_qkv);
    grid.x = tile_count(t.qkv, t.offsets, 1, Shape::kRows);
    grid.z = Shape::kWidth / kKeyGradientCols<Shape>;
    grid.shared_bytes = kKeyGradientBytes<Shape>;
    launch(c, key_gradient_kernel<Shape>, grid, batch, t.logsumexp, t.dy, delta, t.d_qkv);
  });
}

}  // namespace lathe::cuda
