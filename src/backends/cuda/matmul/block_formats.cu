#include "backends/cuda/matmul/block_formats.cuh"
#include "backends/cuda/matmul/blocks.h"

namespace lathe::cuda {
namespace {

// `packs` covers `to`, or whole rows if the segment has a column order.
template <class T>
__global__ void unpack_segment_kernel(Packs packs, SegmentRows segment, View<int32_t> ids, int64_t first_row,
                                      int64_t first_col, int64_t cols, View<T> to) {
  pdl_release_and_wait();
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const int64_t row = ids ? ids[p.row] : first_row + p.row;
  if (row < segment.row || row >= segment.row + segment.rows) return;
  const Floats values = segment.read(row, segment.order ? p.col : first_col + p.col);
  if (!segment.order) return store(to.at(p.row, p.col), p.count, values);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const int64_t col = segment.order[p.col + i] - first_col;
    if (col >= 0 && col < cols) *to.at(p.row, col) = narrow<T>(values[i]);
  }
}

constexpr int kSegmentWarps = 8;

// y (+)= x * weight^T for a few rows of x, with a warp for each row of the segment.
template <class T>
__global__ void __launch_bounds__(kSegmentWarps* kWarp)
    segment_matvec_kernel(View<T> x, int rows, int cols, SegmentRows segment, Write write, Output<T> y) {
  pdl_release_and_wait();
  const int64_t index = int64_t{blockIdx.x} * kSegmentWarps + warp_index(), output = segment.row + index;
  if (index >= segment.rows) return;
  float sums[kBlockMatvecRows] = {};
  for (int col = lane_index() * kPack; col < cols; col += kWarp * kPack) {
    const Floats weights = segment.read(output, col);
#pragma unroll
    for (int r = 0; r < kBlockMatvecRows; ++r) {
      if (r >= rows) break;
      Floats inputs;
      if (!segment.order) inputs = load(x.at(r, col), kPack);
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        sums[r] += weights[i] * (segment.order ? widen(*x.at(r, segment.order[col + i])) : inputs[i]);
    }
  }
#pragma unroll
  for (int r = 0; r < kBlockMatvecRows; ++r) {
    if (r >= rows) break;
    const float sum = warp_reduce(sums[r]);
    if (lane_index() == 0) y.set(r, output, write == Write::add ? y.get(r, output) + sum : sum);
  }
}

}  // namespace

void unpack_segments(const Tensor& weight, const Tensor& ids, int64_t first_row, int64_t first_col,
                     const Tensor& to, Context& c) {
  for (const Segment& segment : weight.formats->segments) {
    const int64_t begin = ids ? 0 : std::max<int64_t>(segment.row - first_row, 0);
    const int64_t end = ids ? to.rows : std::min(segment.row + segment.rows - first_row, to.rows);
    if (begin >= end) continue;
    const Packs packs(end - begin, segment.order >= 0 ? weight.cols : to.cols);
    with_type(to.dtype, [&]<class T>(T) {
      launch(c, unpack_segment_kernel<T>, packs.grid().with_pdl(), packs, SegmentRows(weight, segment), ids,
             first_row + begin, first_col, to.cols, to.row_range(begin, end - begin));
    });
  }
}

void block_matvec(const MatmulArgs& p, Context& c) {
  for (const Segment& segment : p.b.formats->segments) {
    const Grid grid{
        .x = ceil_div(segment.rows, kSegmentWarps), .threads = kSegmentWarps * kWarp, .pdl = true};
    with_type(p.a.dtype, [&]<class T>(T) {
      launch(c, segment_matvec_kernel<T>, grid, p.a, p.a.rows, p.a.cols, SegmentRows(p.b, segment), p.write,
             p.out);
    });
  }
}

}  // namespace lathe::cuda
