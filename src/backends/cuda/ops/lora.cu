#include "backends/cuda/ops/lora.h"

#include "backends/cuda/common/tiles.cuh"

namespace lathe::cuda {
namespace {

constexpr int kLoraThreads = 4 * kWarp;
constexpr int kStepRows = 4 * kWarpRows;
constexpr int kRanks = kWarpRows;
// At rank 8, the partial sums of a region this size are a sixteenth of the bytes that it reads.
constexpr int kRegionRows = 256, kRegionCols = 256;
constexpr int kExpandedCols = 128;

// One side of the adapter: a wide activation and the LoRA matrix that it is multiplied by, x with lora_a or y
// with lora_b.
struct LoraSide {
  struct Slice {
    int column, width;  // in the activation
    int weight_row, weight_column;
    float scale;
  };

  int count = 0, rank = 0, widest = 0;
  Slice slices[kMaxLoraSlices] = {};
  Dropout dropout;
  View<uint32_t> row_keys;

  static LoraSide of_output(const Lora& lora) {
    require_at_most(std::ssize(lora.slices), kMaxLoraSlices, "LoRA slices in a matrix");
    LoraSide side;
    side.rank = static_cast<int>(lora.rank);
    for (const LoraSlice& slice : lora.slices) {
      side.slices[side.count++] = {static_cast<int>(slice.column), static_cast<int>(slice.width), 0,
                                   static_cast<int>(slice.b_column), slice.scale};
      side.widest = std::max(side.widest, static_cast<int>(slice.width));
    }
    return side;
  }

  static LoraSide of_input(const Lora& lora, int64_t width, const Tensor& row_keys) {
    LoraSide side = of_output(lora);
    side.widest = static_cast<int>(width);
    for (int s = 0; s < side.count; ++s)
      side.slices[s] = {0, side.widest, s * side.rank, 0, side.slices[s].scale};
    side.dropout = lora.dropout;
    side.row_keys = row_keys;
    return side;
  }

  __device__ DropoutMask mask(int64_t row, int64_t rows, int slice) const {
    return dropout && row < rows ? dropout.mask(row_keys[row], slice) : DropoutMask{};
  }
};

// Columns [begin, end) of `live` rows of a matrix, counted from (row, col).
template <int kRows, class T, int kCols>
__device__ void fill_from(Tile<T, kCols> tile, View<T> matrix, int64_t row, int64_t col, int64_t live,
                          int begin, int end) {
  const StridedRows<T> source{matrix.at(row, col), static_cast<uint32_t>(matrix.stride), 0,
                              static_cast<int>(live < kRows ? live : kRows)};
  tile.template fill<kRows, kLoraThreads>(source, begin, end);
}

// The shrink step, as vLLM calls it. One pass over a region of dropout(wide), for up to 16 ranks of one
// slice, gives the region's partial sums of
//   scale * dropout(wide) * weight^T, in low_partials [column region][rows, slices * rank], and of
//   low^T * dropout(wide), in weight_partials [row region][the weight's shape].
// Either may be absent.
template <class T>
__global__ void __launch_bounds__(kLoraThreads)
    lora_shrink_kernel(const __grid_constant__ LoraSide side, int64_t rows, View<T> wide, View<T> weight,
                       View<T> low, View<float> low_partials, View<float> weight_partials,
                       int64_t weight_cols) {
  std::byte* next = shared_memory();
  const auto wide_tile = Tile<T, kRegionCols>::take(next, kStepRows);
  const auto weight_tile = Tile<T, kRegionCols>::take(next, kRanks);
  const auto low_tile = Tile<T, kRanks>::take(next, kStepRows);

  const int s = static_cast<int>(blockIdx.x) % side.count;
  const LoraSide::Slice slice = side.slices[s];
  const int first_rank = static_cast<int>(blockIdx.x) / side.count * kRanks;
  const int ranks = min(kRanks, side.rank - first_rank), low_col = s * side.rank + first_rank;
  const int first_col = static_cast<int>(blockIdx.y) * kRegionCols, cols = slice.width - first_col;
  const int weight_row = slice.weight_row + first_rank, weight_col = slice.weight_column + first_col;
  const float kept = 1 / (1 - side.dropout.rate);
  if (low_partials) fill_from<kRanks>(weight_tile, weight, weight_row, weight_col, ranks, 0, cols);

  constexpr int kWarpCols = kRegionCols * kWarp / kLoraThreads;
  Accumulator<kWarpCols> d_weight;
  const int64_t region = int64_t{blockIdx.z} * kRegionRows;
  for (int64_t first = region; first < region + kRegionRows && first < rows; first += kStepRows) {
    __syncthreads();
    fill_from<kStepRows>(wide_tile, wide, first, slice.column + first_col, rows - first, 0, cols);
    if (weight_partials) fill_from<kStepRows>(low_tile, low, first, low_col, rows - first, 0, ranks);
    wait_for_tiles();
    if (side.dropout) {
      // Survivors are scaled afterwards, in f32.
      for (int i = warp_index(); i < kStepRows; i += warp_count()) {
        const DropoutMask mask = side.mask(first + i, rows, s);
        for (int j = lane_index(); j < kRegionCols; j += kWarp) {
          if (dropout_factor(mask, first_col + j) == 0) *wide_tile.at(i, j) = T{};
        }
      }
      __syncthreads();
    }
    if (low_partials) {
      Accumulator<kRanks> sums;
      warp_matmul<kRegionCols, Major::k, Major::k>(sums, wide_tile.from(warp_index() * kWarpRows),
                                                   weight_tile);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t row = first + warp_index() * kWarpRows + sums.row(half);
        if (row >= rows) continue;
        sums.store_row(half, low_partials.at(blockIdx.y, row * side.count * side.rank + low_col), ranks,
                       slice.scale * kept);
      }
    }
    if (weight_partials) {
      warp_matmul<kStepRows, Major::mn, Major::mn>(d_weight, low_tile,
                                                   wide_tile.from(0, warp_index() * kWarpCols));
    }
  }
  const int warp_col = warp_index() * kWarpCols;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!weight_partials || d_weight.row(half) >= ranks) continue;
    const int64_t at = (weight_row + d_weight.row(half)) * weight_cols + weight_col + warp_col;
    d_weight.store_row(half, weight_partials.at(blockIdx.z, at), cols - warp_col, kept);
  }
}

// The expand step: wide = bias + the sum over slices of dropout(low * weight). It only writes `wide`.
template <class T, bool kDropout>
__global__ void __launch_bounds__(kLoraThreads, kDropout ? 3 : 4)
    lora_expand_kernel(const __grid_constant__ LoraSide side, int64_t rows, int cols, View<T> low,
                       View<T> weight, View<float> bias, Output<T> wide) {
  std::byte* next = shared_memory();
  const auto result = Tile<float, kExpandedCols>::take(next, kStepRows);
  const auto weight_tile = Tile<T, kExpandedCols>::take(next, kRanks);
  const auto low_tile = Tile<T, kRanks>::take(next, kStepRows);
  const int64_t first = int64_t{blockIdx.y} * kStepRows;
  const int first_col = static_cast<int>(blockIdx.x) * kExpandedCols, warp_row = warp_index() * kWarpRows;

  Accumulator<kExpandedCols> total;
  for (int s = 0; s < side.count; ++s) {
    const LoraSide::Slice slice = side.slices[s];
    const int begin = slice.column - first_col, end = begin + slice.width;
    if (begin >= kExpandedCols || end <= 0) continue;
    const DropoutMask masks[2] = {side.mask(first + warp_row + total.row(0), rows, s),
                                  side.mask(first + warp_row + total.row(1), rows, s)};
    for (int first_rank = 0; first_rank < side.rank; first_rank += kRanks) {
      const int ranks = min(kRanks, side.rank - first_rank);
      __syncthreads();
      fill_from<kStepRows>(low_tile, low, first, s * side.rank + first_rank, rows - first, 0, ranks);
      fill_from<kRanks>(weight_tile, weight, slice.weight_row + first_rank, slice.weight_column - begin,
                        ranks, begin, end);
      wait_for_tiles();
      if (!kDropout) {
        warp_matmul<kRanks, Major::k, Major::mn>(total, low_tile.from(warp_row), weight_tile);
        continue;
      }
      Accumulator<kExpandedCols> terms;
      warp_matmul<kRanks, Major::k, Major::mn>(terms, low_tile.from(warp_row), weight_tile);
      total.each_with(terms, [&](int half, int col, float& sum, float& term) {
        sum += term * dropout_factor(masks[half], first_col + col);
      });
    }
  }

  // Through shared memory, so that each lane writes 16 bytes in a row.
  total.stage(result.from(warp_row));
  constexpr int kLanesPerRow = kExpandedCols / kPack;
  const int j = lane_index() % kLanesPerRow * kPack, count = cols - first_col - j;
  const Floats biases = bias ? load(bias.at(0, first_col + j), count) : Floats{};
  for (int i = warp_row + lane_index() / kLanesPerRow; i < warp_row + kWarpRows && first + i < rows;
       i += kWarp / kLanesPerRow) {
    Floats values = load_aligned(result.at(i, j)).widened();
#pragma unroll
    for (int k = 0; k < kPack; ++k) values[k] += biases[k];
    wide.set(first + i, first_col + j, count, values);
  }
}

// What lora_shrink_kernel reads and where its sums go. `low_result` and `d_weight` are optional.
struct LoraShrink {
  LoraSide side;
  Tensor wide, weight, low;
  Tensor low_result, d_weight;

  // Takes the partial sums from `allocator`; without a context, that is all it does.
  void run(BumpAllocator& allocator, Context* c) const {
    const Grid shape{.x = side.count * ceil_div(side.rank, kRanks),
                     .y = ceil_div(side.widest, kRegionCols),
                     .z = ceil_div(wide.rows, kRegionRows),
                     .threads = kLoraThreads};
    const Tensor low_partials = low_result ? allocator.take(shape.y, low_result.size()) : Tensor{};
    const Tensor weight_partials = d_weight ? allocator.take(shape.z, d_weight.size()) : Tensor{};
    if (!c) return;
    with_type(wide.dtype, [&]<class T>(T) {
      Grid grid = shape;
      grid.shared_bytes = Tile<T, kRegionCols>::bytes(kStepRows + kRanks) + Tile<T, kRanks>::bytes(kStepRows);
      launch(*c, lora_shrink_kernel<T>, grid, side, wide.rows, wide, weight, low, low_partials,
             weight_partials, d_weight.cols);
    });
    if (low_result) sum_partials(low_partials, low_result, Write::replace, *c);
    if (d_weight) sum_partials(weight_partials, d_weight, Write::add, *c);
  }
};

void expand(const LoraSide& side, DType activations, const Tensor& low, const Tensor& weight,
            const Tensor& bias, const Tensor& wide, Context& c) {
  with_type(activations, [&]<class T>(T) {
    const Grid grid{.x = ceil_div(wide.cols, kExpandedCols),
                    .y = ceil_div(wide.rows, kStepRows),
                    .threads = kLoraThreads,
                    .shared_bytes = Tile<float, kExpandedCols>::bytes(kStepRows) +
                                    Tile<T, kExpandedCols>::bytes(kRanks) +
                                    Tile<T, kRanks>::bytes(kStepRows)};
    launch(c, side.dropout ? lora_expand_kernel<T, true> : lora_expand_kernel<T, false>, grid, side,
           wide.rows, wide.cols, low, weight, bias, wide);
  });
}

int64_t shrink_forward(const Lora& lora, const Args<LinearOp>& t, Context* c) {
  if (lora.slices.empty()) return 0;
  BumpAllocator allocator(c ? c->launch.workspace : nullptr);
  LoraShrink{LoraSide::of_input(lora, t.x.cols, t.row_keys), t.x, t.lora_a, {}, t.low, {}}.run(allocator, c);
  return allocator.used();
}

int64_t shrink_backward(const Lora& lora, const Args<LinearBackwardOp>& t, Context* c) {
  if (lora.slices.empty()) return 0;
  BumpAllocator allocator(c ? c->launch.workspace : nullptr);
  // It includes the slices' scales. While only sizes are wanted, `low` stands in for it.
  const Tensor taken = allocator.take(t.low.rows, t.low.cols, t.dy.dtype), d_low = c ? taken : t.low;
  const LoraSide input = LoraSide::of_input(lora, t.lora_a.cols, t.row_keys);
  LoraShrink{LoraSide::of_output(lora), t.dy, t.lora_b, t.low, d_low, t.d_lora_b}.run(allocator, c);
  if (t.d_lora_a) LoraShrink{input, t.x, {}, d_low, {}, t.d_lora_a}.run(allocator, c);
  if (t.dx && c) expand(input, t.dy.dtype, d_low, t.lora_a, {}, t.dx, *c);
  return allocator.used();
}

}  // namespace

void begin_output(const Lora& lora, const Args<LinearOp>& t, Context& c) {
  shrink_forward(lora, t, &c);
  expand(LoraSide::of_output(lora), t.x.dtype, t.low, t.lora_b, t.bias, t.y, c);
}

int64_t lora_workspace(const Lora& lora, const Args<LinearOp>& t) { return shrink_forward(lora, t, nullptr); }

void lora_backward(const Lora& lora, const Args<LinearBackwardOp>& t, Context& c) {
  shrink_backward(lora, t, &c);
}

int64_t lora_workspace(const Lora& lora, const Args<LinearBackwardOp>& t) {
  return shrink_backward(lora, t, nullptr);
}

}  // namespace lathe::cuda
