#pragma once

#include <type_traits>

#include "backends/cpu/simd/quantized_panels.h"

// int8 and int4 matmuls of many rows. A chunk of a panel is unpacked once and stays in L1, while the inputs
// stream past it in the order in which they lie in memory.
namespace lathe::cpu {
namespace {

// Without VNNI, two products of whole bytes would overflow 16 bits, so int8 is multiplied as 16-bit integers.
template <DType kType>
constexpr bool kInShorts = kType == DType::int8 && !kVnni;

struct ShortInputBlock {
  int16_t codes[kBlockWidth];  // the even columns, and then the odd ones
  float scale;
};

template <DType kType>
using TileInput = std::conditional_t<kInShorts<kType>, ShortInputBlock, InputBlock>;
static_assert(sizeof(TileInput<DType::int8>) <= tile_input_bytes(DType::int8));
static_assert(sizeof(TileInput<DType::int4>) <= tile_input_bytes(DType::int4));

template <DType kType>
struct UnpackedBlock {
  static constexpr int kSteps = kInShorts<kType> ? 16 : 8;
  // Blocks that take about half of the smallest L1.
  static constexpr int64_t kMostInChunk = 16 * 8 / kSteps * 16 / (kLanes < 8 ? 8 : kLanes);

  Vec scales[kVectors];
  Bits codes[kSteps][kVectors];
};

template <DType kType>
LATHE_INLINE int64_t chunk_blocks(int64_t blocks) {
  const int64_t most = UnpackedBlock<kType>::kMostInChunk, chunks = (blocks + most - 1) / most;
  return (blocks + chunks - 1) / chunks;
}

// Inputs are ordered by chunk, tile, block and row. The chunk has `count` blocks from `first` on.
template <DType kType>
LATHE_INLINE TileInput<kType>* inputs_at(const InputTiles& x, int64_t tile, int64_t first, int64_t count) {
  return static_cast<TileInput<kType>*>(x.data) + (first * x.tiles + tile * count) * kInputTileRows;
}

template <DType kType>
void quantize_tile_as(const float* x, int64_t x_row, int64_t rows, const InputTiles& to, int64_t tile) {
  const int64_t chunk = chunk_blocks<kType>(to.blocks);
  for (int64_t first = 0; first < to.blocks; first += chunk) {
    const int64_t count = min_of(chunk, to.blocks - first);
    TileInput<kType>* input = inputs_at<kType>(to, tile, first, count);
    for (int64_t block = first; block < first + count; ++block) {
      for (int64_t r = 0; r < kInputTileRows; ++r, ++input) {
        const float* values = x + r * x_row + block * kBlockWidth;
        if (r >= rows) {
          *input = {};
        } else if constexpr (kInShorts<kType>) {
          InputBlock bytes;
          quantize_inputs(kType, values, 1, &bytes);
          using Pairs = int16_t __attribute__((vector_size(kBlockWidth)));
          using UnsignedPairs = uint16_t __attribute__((vector_size(kBlockWidth)));
          store(input->codes, Pairs(load<UnsignedPairs>(bytes.codes) << 8) >> 8);
          store(input->codes + kBlockWidth / 2, load<Pairs>(bytes.codes) >> 8);
          input->scale = bytes.scale;
        } else {
          quantize_inputs(kType, values, 1, input);
          // It starts the low half of a lane, whose sum still fits: 2 * 16 * 8 * 127 < 2^15.
          if (!kVnni) input->correction &= 0xffff;
        }
      }
    }
  }
}

void quantize_tile(const float* x, int64_t x_row, int64_t rows, const InputTiles& to, int64_t tile) {
  (to.type == DType::int8 ? quantize_tile_as<DType::int8> : quantize_tile_as<DType::int4>)(x, x_row, rows, to,
                                                                                           tile);
}

template <DType kType>
LATHE_INLINE void unpack(const PanelBlock<kType>& from, UnpackedBlock<kType>& to) {
  LATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
    to.scales[v] = widen_f16(load<Halves>(from.scales[v]));
    LATHE_UNROLL for (int step = 0; step < kBlockWidth / 4; ++step) {
      const Bits codes = codes_at(from, step, v);
      if constexpr (kInShorts<kType>) {
        constexpr int16_t kOffset = code_offset(kType);
        to.codes[step][v] = Bits(Shorts(codes & 0x00ff00ff) - kOffset);
        to.codes[kBlockWidth / 4 + step][v] = Bits(Shorts(codes >> 8 & 0x00ff00ff) - kOffset);
      } else {
        to.codes[step][v] = codes;
      }
    }
  }
}

LATHE_INLINE void add_short_products(Bits& sum, Bits codes, Bits x) {
  sum += Bits(multiply_short_pairs(codes, x));
#if defined(__AVX2__)
  asm("" : "+v"(sum));  // as in add_products()
#endif
}

using TileSums = Vec[kInputTileRows][kVectors];

// Adds one block's products to a tile. Its 12 integer sums, a step of the weights and a broadcast leave AVX2
// one register, so there the float sums stay in L1.
template <DType kType>
LATHE_INLINE void add_block(TileSums& sums, const UnpackedBlock<kType>& block, const TileInput<kType>* x) {
  Bits dots[kInputTileRows][kVectors] = {};
  if constexpr (!kInShorts<kType>) {
    LATHE_UNROLL for (int r = 0; r < kInputTileRows; ++r) {
      LATHE_UNROLL for (Bits& dot : dots[r]) dot += static_cast<uint32_t>(x[r].correction);
    }
  }
  LATHE_UNROLL for (int step = 0; step < block.kSteps; ++step) {
    LATHE_UNROLL for (int r = 0; r < kInputTileRows; ++r) {
      const Bits inputs = Bits{} + load<uint32_t>(reinterpret_cast<const char*>(x[r].codes) + 4 * step);
      LATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
        kInShorts<kType> ? add_short_products(dots[r][v], block.codes[step][v], inputs)
                         : add_products(dots[r][v], block.codes[step][v], inputs);
      }
    }
  }
  LATHE_UNROLL for (int r = 0; r < kInputTileRows; ++r) {
    LATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Ints total = kVnni || kInShorts<kType> ? Ints(dots[r][v]) : add_pairs(Shorts(dots[r][v]), 1);
      multiply_add(sums[r][v], to_floats(total), block.scales[v] * x[r].scale);
    }
  }
}

// Lines of the next chunk of weights that a tile prefetches with each block, at most.
constexpr int64_t kTileFetchLines = 2;

template <DType kType>
[[gnu::noinline]] void add_chunk(TileSums& sums, const UnpackedBlock<kType>* block, const TileInput<kType>* x,
                                 int64_t count, const char* fetch, int64_t fetch_step) {
  constexpr bool kInRegisters = kLanes == 16;
  TileSums held;
  LATHE_UNROLL for (int i = 0; kInRegisters && i < kInputTileRows * kVectors; ++i)
      held[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
  for (; count > 0; --count, ++block, x += kInputTileRows) {
    LATHE_UNROLL for (int i = 0; i < kTileFetchLines; ++i, fetch += fetch_step) prefetch_to_l2(fetch);
    add_block(kInRegisters ? held : sums, *block, x);
    if (!kInRegisters) asm("" ::: "memory");  // or GCC moves the sums into registers that it does not have
  }
  LATHE_UNROLL for (int i = 0; kInRegisters && i < kInputTileRows * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = held[i / kVectors][i % kVectors];
}

template <DType kType>
void multiply_tiles(const TiledMatmulArgs& p) {
  const int64_t tiles = (p.m + kInputTileRows - 1) / kInputTileRows, chunk = chunk_blocks<kType>(p.x.blocks);
  const int64_t fetches = tiles * kTileFetchLines,
                fetch_step = min_of(64, (int64_t{sizeof(PanelBlock<kType>)} + fetches - 1) / fetches);
  const auto* panel = static_cast<const PanelBlock<kType>*>(p.panel);
  UnpackedBlock<kType> unpacked[UnpackedBlock<kType>::kMostInChunk];
  TileSums sums[kMostTiledRows / kInputTileRows];
  __builtin_memset(sums, 0, tiles * sizeof(TileSums));
  for (int64_t first = 0; first < p.x.blocks; first += chunk) {
    const int64_t count = min_of(chunk, p.x.blocks - first);
    const bool last = first + count == p.x.blocks;
    for (int64_t i = 0; i < count; ++i) unpack(panel[first + i], unpacked[i]);
    const auto* fetch = reinterpret_cast<const char*>(panel + first + count);
    for (int64_t tile = 0; tile < tiles; ++tile, fetch += count * kTileFetchLines * fetch_step) {
      float* y = p.y + tile * kInputTileRows * p.y_row;
      const int64_t rows = last ? min_of(kInputTileRows, p.m - tile * kInputTileRows) : 0;
      for (int64_t r = 0; r < rows; ++r) {
        for (int j = 0; j < kPanelRows; j += 16) __builtin_prefetch(y + r * p.y_row + j, 1);
      }
      add_chunk<kType>(sums[tile], unpacked, inputs_at<kType>(p.x, p.first_tile + tile, first, count), count,
                       fetch, fetch_step);
      for (int64_t r = 0; r < rows; ++r) store_results(y + r * p.y_row, sums[tile][r], p.n);
    }
  }
}

void matmul_tiles(const TiledMatmulArgs& p) {
  p.x.type == DType::int8 ? multiply_tiles<DType::int8>(p) : multiply_tiles<DType::int4>(p);
}

}  // namespace
}  // namespace lathe::cpu
