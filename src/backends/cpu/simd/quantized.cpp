#include "backends/cpu/matmul/quantized_kernels.h"
#include "backends/cpu/simd/quantized_panels.h"
#include "backends/cpu/simd/quantized_tiles.h"

namespace lathe::cpu {
namespace {

// A tile's integer sums must stay in registers, beside the weights. Without VNNI, int8 takes two for each.
#if defined(__AVX512VNNI__)
template <DType>
constexpr int kTileRows = 6;
#else
template <DType kType>
constexpr int kTileRows = (kType == DType::int8 ? 2 : 4) + (kLanes == 16 ? 2 : 0);
#endif

// Far enough to cover the latency of memory at the rate of one core, which is higher where there is AVX-512.
constexpr int64_t kPrefetchBytes = kLanes == 16 ? 4096 : 2048;

// Weights to prefetch: `step` bytes with each block.
struct Prefetch {
  const char* next;
  int64_t step;
};

template <DType kType, int kRows>
void microkernel(const QuantizedMatmulArgs& p, int64_t row, Prefetch prefetch) {
  if constexpr (kRows > 1) {
    if (p.m - row < kRows) return microkernel<kType, kRows - 1>(p, row, prefetch);
  }
  const int64_t blocks = p.blocks;
  const InputBlock* x = p.x + row * blocks;
  const auto* block = static_cast<const PanelBlock<kType>*>(p.panel);
  Vec sums[kRows][kVectors] = {};
  for (const auto* end = block + blocks; block < end; ++block, ++x, prefetch.next += prefetch.step) {
    for (int64_t i = 0; i < prefetch.step; i += 64) prefetch_to_l2(prefetch.next + i);
    ByteSum dots[kRows][kVectors];
    LATHE_UNROLL for (int r = 0; r < kRows; ++r) {
      LATHE_UNROLL for (ByteSum& dot : dots[r]) dot.start(x[r * blocks].correction);
    }
    LATHE_UNROLL for (int step = 0; step < kBlockWidth / 4; ++step) {
      Bits weights[kVectors];
      LATHE_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = codes_at(*block, step, v);
      LATHE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Bits inputs = Bits{} + load<uint32_t>(x[r * blocks].codes + 4 * step);
        LATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
          kType == DType::int8 ? dots[r][v].add_bytes(weights[v], inputs)
                               : dots[r][v].add_nibbles(weights[v], inputs);
        }
      }
    }
    LATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec scales = widen_f16(load<Halves>(block->scales[v]));
      LATHE_UNROLL for (int r = 0; r < kRows; ++r) {
        multiply_add(sums[r][v], to_floats(dots[r][v].total()), scales * x[r * blocks].scale);
      }
    }
  }
  LATHE_UNROLL for (int r = 0; r < kRows; ++r) store_results(p.y + (row + r) * p.y_row, sums[r], p.n);
}

// A single tile prefetches just ahead of itself. Several tiles each prefetch a part of the next panel.
template <DType kType>
void multiply_panel(const QuantizedMatmulArgs& p) {
  constexpr int64_t kRows = kTileRows<kType>, kBytes = sizeof(PanelBlock<kType>);
  const int64_t tiles = (p.m + kRows - 1) / kRows;
  Prefetch prefetch{static_cast<const char*>(p.panel) + (tiles == 1 ? kPrefetchBytes : p.blocks * kBytes),
                    (kBytes + tiles - 1) / tiles};
  for (int64_t row = 0; row < p.m; row += kRows, prefetch.next += p.blocks * prefetch.step)
    microkernel<kType, kRows>(p, row, prefetch);
}

void matmul(const QuantizedMatmulArgs& p) {
  p.type == DType::int8 ? multiply_panel<DType::int8>(p) : multiply_panel<DType::int4>(p);
}

// Where a block's column lies in its row's words.
template <DType kType>
struct CodePosition {
  int word, shift;

  LATHE_INLINE explicit CodePosition(int column)
      : word(column / 4 % PanelBlock<kType>::kWords),
        shift(column % 4 * 8 + (kType == DType::int4 && column >= 16 ? 4 : 0)) {}
};

template <DType kType>
void encode_blocks(const float* values, int64_t blocks, void* panel) {
  auto* block = static_cast<PanelBlock<kType>*>(panel);
  for (; blocks > 0; --blocks, ++block, values += kBlockWidth * kPanelRows) {
    for (int v = 0; v < kVectors; ++v) {
      Vec columns[kBlockWidth];
      for (int i = 0; i < kBlockWidth; ++i) columns[i] = load(values + i * kPanelRows + v * kLanes);
      const Halves scales = narrow_f16(choose_scale<kType>(columns));
      store(block->scales[v], scales);
      const Vec inverse = inverse_or_zero(widen_f16(scales));
      Bits words[PanelBlock<kType>::kWords] = {};
      for (int i = 0; i < kBlockWidth; ++i) {
        const Ints codes = __builtin_convertvector(nearest_code<kType>(columns[i], inverse), Ints);
        const CodePosition<kType> position(i);
        words[position.word] |= Bits(codes + code_offset(kType)) << position.shift;
      }
      for (int i = 0; i < block->kWords; ++i) store(block->words[i][v], words[i]);
    }
  }
}

void encode(DType type, const float* values, int64_t blocks, void* panel) {
  (type == DType::int8 ? encode_blocks<DType::int8> : encode_blocks<DType::int4>)(values, blocks, panel);
}

template <DType kType>
void decode_blocks(const void* panel, int64_t blocks, float* values, int64_t values_row) {
  const auto* block = static_cast<const PanelBlock<kType>*>(panel);
  for (; blocks > 0; --blocks, ++block) {
    for (int i = 0; i < kBlockWidth; ++i, values += values_row) {
      const CodePosition<kType> position(i);
      for (int v = 0; v < kVectors; ++v) {
        const Bits held =
            (load<Bits>(block->words[position.word][v]) >> position.shift) & (2 * code_offset(kType) - 1);
        store(values + v * kLanes,
              to_floats(Ints(held) - code_offset(kType)) * widen_f16(load<Halves>(block->scales[v])));
      }
    }
  }
}

void decode(DType type, const void* panel, int64_t blocks, float* values, int64_t values_row) {
  (type == DType::int8 ? decode_blocks<DType::int8> : decode_blocks<DType::int4>)(panel, blocks, values,
                                                                                  values_row);
}

}  // namespace

// Constant-initialised: no code of this file may run before the CPU has been asked what it has.
namespace LATHE_INSTRUCTION_SET {
extern constinit const QuantizedKernels kQuantizedKernels = {
    kPanelRows, kLanes > 4, quantize_inputs, matmul, quantize_tile, matmul_tiles, encode, decode};
}

}  // namespace lathe::cpu
