#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/matmul/blocks.h"
#include "backends/cuda/ops/kernels.h"
#include "quant/blocks.h"

namespace lathe::cuda {
namespace {

template <class Stored, class T>
__global__ void embedding_kernel(Packs packs, View<int32_t> ids, View<Stored> table, View<T> y) {
  pdl_release_and_wait();
  const Packs::Position p = packs.mine();
  if (p.count > 0) store(y.at(p.row, p.col), p.count, load(table.at(ids[p.row], p.col), p.count));
}

// A block for each token.
template <class T>
__global__ void embedding_backward_kernel(View<int32_t> ids, View<T> dy, View<float> d_table, int cols) {
  const int64_t row = blockIdx.x, id = ids[row];
  for (int col = thread_index(); col < cols; col += thread_count())
    atomicAdd(d_table.at(id, col), widen(*dy.at(row, col)));
}

// Deterministic, without atomics. A warp owns 256 columns of the ids with id % gridDim.x == blockIdx.x, and
// adds their rows in order.
template <class T>
__global__ void ordered_embedding_backward_kernel(View<int32_t> ids, View<T> dy, View<float> d_table,
                                                  int rows, int cols) {
  const int col = (static_cast<int>(blockIdx.y) * kWarp + lane_index()) * kPack;
  for (int first = 0; first < rows; first += kWarp) {
    const int candidate = first + lane_index();
    unsigned owned = __ballot_sync(kAllLanes, candidate < rows && ids[candidate] % gridDim.x == blockIdx.x);
    for (; owned != 0 && col < cols; owned &= owned - 1) {
      const int row = first + __ffs(static_cast<int>(owned)) - 1;
      float* to = d_table.at(ids[row], col);
      const Floats gradient = load(dy.at(row, col), cols - col);
      Floats sum = load(to, cols - col);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum[i] += gradient[i];
      store(to, cols - col, sum);
    }
  }
}

template <class T>
__global__ void scatter_rows_kernel(Packs packs, View<int32_t> rows, int count, View<T> x, View<T> y) {
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = (low + high) / 2;
    if (rows[middle] < p.row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const bool listed = low < count && rows[low] == p.row;
  store(y.at(p.row, p.col), p.count, listed ? load(x.at(low, p.col), p.count) : Floats{});
}

}  // namespace

void run(const EmbeddingOp&, const Args<EmbeddingOp>& t, Context& c) {
  if (has_blocks(t.table.dtype)) return decode_blocks(t.table, t.ids, 0, 0, t.y, c);
  const Packs packs(t.y.rows, t.y.cols);
  with_type(t.table.dtype, [&]<class Stored>(Stored) {
    with_type(t.y.dtype, [&]<class T>(T) {
      launch(c, embedding_kernel<Stored, T>, packs.grid().with_pdl(), packs, t.ids, t.table, t.y);
    });
  });
}

void run(const EmbeddingBackwardOp&, const Args<EmbeddingBackwardOp>& t, Context& c) {
  with_type(t.dy.dtype, [&]<class T>(T) {
    if (!c.deterministic)
      return launch(c, embedding_backward_kernel<T>, {.x = t.dy.rows}, t.ids, t.dy, t.d_table, t.dy.cols);
    const Grid grid{.x = 4 * c.device.sm_count, .y = ceil_div(t.dy.cols, kWarp * kPack), .threads = kWarp};
    launch(c, ordered_embedding_backward_kernel<T>, grid, t.ids, t.dy, t.d_table, t.dy.rows, t.dy.cols);
  });
}

void run(const ScatterRowsOp&, const Args<ScatterRowsOp>& t, Context& c) {
  const Packs packs(t.y.rows, t.y.cols);
  with_type(t.y.dtype, [&]<class T>(T) {
    launch(c, scatter_rows_kernel<T>, packs.grid(), packs, t.rows, t.x.rows, t.x, t.y);
  });
}

}  // namespace lathe::cuda
