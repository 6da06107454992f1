#include "backends/cpu/simd/block_tiles.h"

namespace lathe::cpu {
namespace {

using RowSums = Vec[kBlockVectors];

// Up to this many rows, codes go from the panel straight to the multiplications. Portable code is long and
// gains little from that.
constexpr int kDirectRows = kLanes == 4 ? 1 : 6;
// A tile's integer sums must stay in registers, beside the codes.
constexpr int kExpandedRows = kLanes / 4 + 2;
// The rows that share one expansion. Their sums stay in L1.
constexpr int64_t kSlabRows = 192;

void store_sums(const BlockMatmulArgs& p, int64_t first, int64_t rows, const RowSums* sums) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int v = 0; v < kBlockVectors; ++v) {
      float* y = p.y + (first + r) * p.y_row + v * kLanes;
      const int64_t count = p.n - v * kLanes;
      if (count >= kLanes) {
        store(y, sums[r][v]);
      } else if (count > 0) {
        store_first(y, sums[r][v], count);
      }
    }
  }
}

template <class F, int kRows>
void multiply_directly(const BlockMatmulArgs& p) {
  if constexpr (kRows > 1) {
    if (p.m < kRows) return multiply_directly<F, kRows - 1>(p);
  }
  constexpr uint64_t kInChunk = kChunkWidth / F::kScheme.width;
  const auto* blocks = static_cast<const PackedBlock<F>*>(p.panel);
  RowSums sums[kRows] = {};
  for (uint64_t i = 0, count = p.cols / F::kScheme.width; i < count; ++i) {
    BlockFactors<F::kScheme> factors;
    factors.read(blocks[i]);
    multiply_block<F::kScheme, kRows, true>(blocks[i], factors, p.x + i / kInChunk * p.x_stride,
                                            static_cast<int>(i % kInChunk), sums);
  }
  store_sums(p, 0, kRows, sums);
}

template <Scheme kScheme, int kRows>
[[gnu::noinline]] void multiply_tile(const ExpandedBlock<kScheme>* __restrict blocks, int count,
                                     const InputChunk* __restrict x, RowSums* __restrict sums) {
  LATHE_KEEP_LOOP for (int i = 0; i < (kScheme.width == kChunkWidth ? 1 : count); ++i)
      multiply_block<kScheme, kRows, false>(blocks[i], blocks[i].factors, x, i, sums);
}

// Expands a chunk of the panel at a time, in L1, and multiplies all the rows by it.
template <class F>
void multiply_expanded(const BlockMatmulArgs& p, int64_t first, int64_t rows) {
  constexpr Scheme kScheme = F::kScheme;
  constexpr int64_t kInChunk = kChunkWidth / kScheme.width, kChunkBytes = kInChunk * sizeof(PackedBlock<F>);
  RowSums sums[kSlabRows];
  __builtin_memset(sums, 0, rows * sizeof(RowSums));
  ExpandedBlock<kScheme> expanded[kInChunk];
  const auto* block = static_cast<const PackedBlock<F>*>(p.panel);
  const InputChunk* x = p.x + first;
  // Each tile prefetches its share of a later chunk.
  const int64_t tiles = rows / kExpandedRows + rows % kExpandedRows,
                share = (kChunkBytes / 64 + tiles) / tiles * 64;
  for (int64_t left = p.cols / kScheme.width; left > 0; left -= kInChunk, x += p.x_stride) {
    const int count = static_cast<int>(min_of(left, kInChunk));
    LATHE_KEEP_LOOP for (int i = 0; i < count; ++i) expanded[i].read(*block++);
    const char* ahead = reinterpret_cast<const char*>(block) + kChunkBytes;
    for (int64_t row = 0, done = 0; row < rows;) {
      for (const int64_t end = min_of(done + share, kChunkBytes); done < end; done += 64)
        prefetch_to_l2(ahead + done);
      const bool whole = row + kExpandedRows <= rows;
      whole ? multiply_tile<kScheme, kExpandedRows>(expanded, count, x + row, sums + row)
            : multiply_tile<kScheme, 1>(expanded, count, x + row, sums + row);
      row += whole ? kExpandedRows : 1;
    }
  }
  store_sums(p, first, rows, sums);
}

template <class F>
void multiply_by_panel(const BlockMatmulArgs& p) {
  if (p.m <= kDirectRows) return multiply_directly<F, kDirectRows>(p);
  for (int64_t first = 0; first < p.m; first += kSlabRows)
    multiply_expanded<F>(p, first, min_of(kSlabRows, p.m - first));
}

template <class F>
constexpr BlockKernels kKernelsOf = {kBlockPanelRows,
                                     sizeof(PackedBlock<F>) / kBlockPanelRows,
                                     pack_panel<F>,
                                     decode_panel<F>,
                                     quantize_chunks<F::kScheme>,
                                     multiply_by_panel<F>};

const BlockKernels* kernels_of(BlockType type) {
  switch (type) {
    case BlockType::q8_0: return &kKernelsOf<Q8_0>;
    case BlockType::q4_0: return &kKernelsOf<Q4_0>;
    case BlockType::q4_1: return &kKernelsOf<Q4_1>;
    case BlockType::q5_0: return &kKernelsOf<Q5_0>;
    case BlockType::q5_1: return &kKernelsOf<Q5_1>;
    case BlockType::q4_k: return &kKernelsOf<Q4_K>;
    case BlockType::q5_k: return &kKernelsOf<Q5_K>;
    case BlockType::q6_k: return &kKernelsOf<Q6_K>;
    case BlockType::iq4_nl: return &kKernelsOf<IQ4_NL>;
    case BlockType::iq4_xs: return &kKernelsOf<IQ4_XS>;
    case BlockType::mxfp4: return &kKernelsOf<MXFP4>;
    case BlockType::q4_zp: return &kKernelsOf<Q4_ZP>;
    default: return nullptr;
  }
}

// An E4M3 value is 256 times the f16 that has its bits in the right places.
void unpack_fp8(const void* blocks, int64_t count, float* values) {
  using Codec = codec::FP8;
  const auto* block = static_cast<const uint8_t*>(blocks);
  for (; count > 0; count -= Codec::kWidth, block += Codec::kBytes) {
    prefetch_to_l2(block + kBlockPrefetchBytes);
    const Vec scale = splat(load<float>(block));
    LATHE_UNROLL for (int i = 0; i < Codec::kWidth; i += kLanes, values += kLanes) {
      const Halves bits = widen_signed_bytes(block + 4 + i) << 7 & 0xbf80;
      const auto is_nan = Halves((bits & 0x3f80) == 0x3f80);
      store(values, widen_f16(bits | is_nan) * 256 * scale);
    }
  }
}

}  // namespace

// Constant-initialised: no code of this file may run before the CPU has been asked what it has.
namespace LATHE_INSTRUCTION_SET {
extern constinit const BlockKernelSet kBlockKernels = {kernels_of, unpack_fp8};
}

}  // namespace lathe::cpu
