#include "backends/cuda/matmul/blocks.cuh"
#include "backends/cuda/matmul/blocks.h"

namespace lathe::cuda {
namespace {

// In both kernels, `packs` has a pack for each piece of a row that a thread takes.
template <DType kType, class T>
__global__ void encode_kernel(Packs packs, View<T> weight, BlockMatrix blocks) {
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const int64_t block = p.col / kPack;
  float values[kBlockWidth];
#pragma unroll
  for (int first = 0; first < kBlockWidth; first += kPack) {
    const Floats pack = load(weight.at(p.row, block * kBlockWidth + first), kPack);
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[first + i] = pack[i];
  }
  const F16 scale = narrow<F16>(choose_scale<kType>(values));
  blocks.scale(p.row, block) = static_cast<uint16_t>(scale);
  encode_block<kType>(values, widen(scale), blocks.codes(p.row, block));
}

template <DType kType, class T>
__global__ void decode_kernel(Packs packs, BlockMatrix blocks, View<int32_t> ids, int64_t first_row,
                              int first_half, View<T> to) {
  pdl_release_and_wait();
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  const int half = static_cast<int>(p.col / kPack);
  HalfBlock<kType> piece;
  piece.fetch(blocks, ids ? ids[p.row] : first_row + p.row, first_half + half);
#pragma unroll
  for (int pack = 0; pack < 2; ++pack)
    store(to.at(p.row, piece.column(half, pack)), kPack, piece.values(pack));
}

// Every block reads all of x from the L2 cache. Beyond this many rows, that costs more than dequantizing the
// weight to memory once.
constexpr int kFusedRows = 32;
constexpr int kFusedOutputs = 16, kFusedWarps = 8, kGroups = kFusedRows / 8;

// y (+)= x * weight^T, dequantizing in registers for the tensor cores. The warps split k. The four lanes that
// feed a row each load a half block and the same columns of x, which works because a sum's terms may come in
// any order.
template <DType kType, class T>
__global__ void __launch_bounds__(kFusedWarps* kWarp)
    quantized_matmul_kernel(View<T> x, int rows, BlockMatrix weight, int outputs, Write write, Output<T> y) {
  pdl_release_and_wait();
  const int first = static_cast<int>(blockIdx.x) * kFusedOutputs, line = lane_index() / 4;
  const int halves = 2 * static_cast<int>(weight.row_blocks);
  const auto fetch = [&](HalfBlock<kType>(&pieces)[2], int half) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      pieces[which] = {};
      if (half < halves) pieces[which].fetch(weight, min(first + line + 8 * which, outputs - 1), half);
    }
  };

  float sums[kGroups][4] = {};
  HalfBlock<kType> coming[2];
  fetch(coming, 4 * warp_index() + lane_index() % 4);
  for (int start = 4 * warp_index(); start < halves; start += 4 * kFusedWarps) {
    const int half = start + lane_index() % 4;
    const HalfBlock<kType> pieces[2] = {coming[0], coming[1]};
    fetch(coming, half + 4 * kFusedWarps);
#pragma unroll
    for (int pack = 0; pack < 2; ++pack) {
      const Floats upper = pieces[0].values(pack), lower = pieces[1].values(pack);
      uint32_t left[2][4];
#pragma unroll
      for (int i = 0; i < kPack; i += 2) {
        left[i / 4][i % 4] = narrow_pair<T>(upper[i], upper[i + 1]);
        left[i / 4][i % 4 + 1] = narrow_pair<T>(lower[i], lower[i + 1]);
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (8 * group >= rows) break;
        const int row = 8 * group + line;
        const Pack<T> right =
            row < rows && half < halves ? load_aligned(x.at(row, pieces[0].column(half, pack))) : Pack<T>{};
#pragma unroll
        for (int i = 0; i < 2; ++i)
          mma_m16n8k16<std::is_same_v<T, Bf16>>(sums[group], left[i], right.words[2 * i],
                                                right.words[2 * i + 1]);
      }
    }
  }

  auto* of_warps = reinterpret_cast<float(*)[kFusedRows][kFusedOutputs]>(shared_memory());
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      of_warps[warp_index()][8 * group + 2 * (lane_index() % 4) + i % 2][line + 8 * (i / 2)] = sums[group][i];
  }
  __syncthreads();
  for (int at = thread_index(); at < rows * kFusedOutputs; at += thread_count()) {
    const int row = at / kFusedOutputs, output = at % kFusedOutputs;
    if (first + output >= outputs) continue;
    float sum = write == Write::add ? y.get(row, first + output) : 0;
#pragma unroll
    for (int warp = 0; warp < kFusedWarps; ++warp) sum += of_warps[warp][row][output];
    y.set(row, first + output, sum);
  }
}

void fused_dequantize_matmul(const MatmulArgs& p, Context& c) {
  const Grid grid{.x = ceil_div(p.b.rows, kFusedOutputs),
                  .threads = kFusedWarps * kWarp,
                  .shared_bytes = int64_t{4} * kFusedWarps * kFusedRows * kFusedOutputs,
                  .pdl = true};
  with_blocks(p.b.dtype, [&]<class Type>(Type) {
    with_type(p.a.dtype, [&]<class T>(T) {
      if constexpr (sizeof(T) == 2)
        launch(c, quantized_matmul_kernel<Type::value, T>, grid, p.a, p.a.rows, BlockMatrix(p.b), p.b.rows,
               p.write, p.out);
    });
  });
}

// How many of a matmul's `outputs` one chunk of the dequantized weight gives. Chunks never split k.
int64_t chunk_outputs(int64_t outputs, int64_t depth, DType dtype, const Device& device) {
  constexpr int64_t kTile = 128;
  const int64_t affordable = device.memory_bytes / 512 / (depth * size_of(dtype));
  const int64_t chunks = ceil_div(outputs, std::max(affordable, kTile));
  return std::min(outputs, round_up(ceil_div(outputs, chunks), kTile));
}

}  // namespace

void encode_blocks(const Tensor& weight, const Tensor& blocks, Context& c) {
  const Packs packs(weight.rows, weight.cols / kBlockWidth * kPack);
  with_blocks(blocks.dtype, [&]<class Type>(Type) {
    with_type(weight.dtype, [&]<class T>(T) {
      launch(c, encode_kernel<Type::value, T>, packs.grid(), packs, weight, BlockMatrix(blocks));
    });
  });
}

void decode_blocks(const Tensor& blocks, const Tensor& ids, int64_t first_row, int64_t first_col,
                   const Tensor& to, Context& c) {
  if (blocks.formats) return unpack_segments(blocks, ids, first_row, first_col, to, c);
  const Packs packs(to.rows, to.cols / kHalfWidth * kPack);
  with_blocks(blocks.dtype, [&]<class Type>(Type) {
    with_type(to.dtype, [&]<class T>(T) {
      launch(c, decode_kernel<Type::value, T>, packs.grid().with_pdl(), packs, BlockMatrix(blocks), ids,
             first_row, first_col / kHalfWidth, to);
    });
  });
}

int64_t dequantize_workspace_bytes(const Tensor& weight, DType dtype, const Device& device) {
  if (!has_blocks(weight.dtype)) return 0;
  return size_of(dtype) * std::max(chunk_outputs(weight.rows, weight.cols, dtype, device) * weight.cols,
                                   chunk_outputs(weight.cols, weight.rows, dtype, device) * weight.rows);
}

void quantized_matmul(const MatmulArgs& p, Context& c) {
  const bool forward = p.kind == MatmulKind::forward;
  if (forward && p.b.formats && p.a.rows <= kBlockMatvecRows) return block_matvec(p, c);
  if (forward && !p.b.formats && p.a.rows <= kFusedRows && p.a.dtype != DType::f32 && has_aligned_rows(p.a))
    return fused_dequantize_matmul(p, c);
  const int64_t depth = p.a.cols, step = chunk_outputs(p.out.cols, depth, p.a.dtype, c.device);
  for (int64_t first = 0; first < p.out.cols; first += step) {
    const int64_t outputs = std::min(step, p.out.cols - first);
    const Tensor chunk =
        Tensor::dense(p.workspace, forward ? outputs : depth, forward ? depth : outputs, p.a.dtype);
    decode_blocks(p.b, {}, forward ? first : 0, forward ? 0 : first, chunk, c);
    matmul({p.kind, p.a, chunk, p.out.col_range(first, outputs), p.write}, c);
  }
}

}  // namespace lathe::cuda
