#pragma once

#include "backends/cpu/simd/block_panels.h"
#include "backends/cpu/simd/block_sums.h"

// Multiplies a few rows of activations by one block of a panel. The block is read as it is packed, or else
// after it has been expanded to a byte for each code. Both give the same bits.
namespace lathe::cpu {
namespace {

// All of a block but its codes, ready for use.
template <Scheme kScheme>
struct BlockFactors {
  static constexpr bool kWide = kScheme.width > kPartWidth;
  static constexpr int kPasses = kScheme.width / kPartWidth * Passes<kScheme>::kCount;

  Vec scales[kBlockVectors], offsets[kBlockVectors];
  Bits multipliers[kWide ? kPasses : 1][kBlockVectors];
  Bits offset_pairs[kWide ? 4 : 1][kBlockVectors];  // see offset_pair_of()

  template <class F>
  LATHE_INLINE void read(const PackedBlock<F>& block) {
    using P = Passes<kScheme>;
    LATHE_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      scales[v] = block.scales(v);
      if constexpr (kScheme.has_offsets) offsets[v] = block.offsets(v);
      if constexpr (kWide) {
        Bits held[F::kMultiplierWords];
        for (int i = 0; i < F::kMultiplierWords; ++i) held[i] = block.word(i, v);
        LATHE_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
          const int group = pass * kScheme.width / kPasses / F::Codec::kGroup;
          const Bits multiplier = multiplier_from(F::multipliers(held, group / 4), group % 4);
          multipliers[pass][v] = P::shift(pass % P::kCount) == 0 ? multiplier : Bits(Shorts(multiplier) * 16);
        }
        if constexpr (kScheme.has_offsets) {
          LATHE_UNROLL for (int i = 0; i < 4; ++i) offset_pairs[i][v] =
              F::offset_multipliers(held, i / 2) >> (i % 2 * 8) & 0x00ff00ff;
        }
      }
    }
  }
};

template <class F>
LATHE_INLINE Bits codes_of(const PackedBlock<F>& block, int part, int pass, int i, int v) {
  using P = Passes<F::kScheme>;
  if constexpr (P::kByNibbles)
    return pass == 0 ? block.template codes<0, 15>(part, i, v) : block.template codes<4, 15>(part, i, v);
  return block.codes(part, P::step(pass, i), v);
}

template <Scheme kScheme>
struct ExpandedBlock {
  using P = Passes<kScheme>;

  BlockFactors<kScheme> factors;
  Bits codes[kScheme.width / kPartWidth][P::kCount][P::kSteps][kBlockVectors];

  template <class F>
  LATHE_INLINE void read(const PackedBlock<F>& block) {
    factors.read(block);
    LATHE_KEEP_LOOP for (int part = 0; part < block.kParts; ++part) {
      LATHE_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
        Bits expanded[P::kCount * P::kSteps];
        LATHE_UNROLL for (int i = 0; i < P::kCount * P::kSteps; ++i) expanded[i] =
            codes_of(block, part, i / P::kSteps, i % P::kSteps, v);
        LATHE_UNROLL for (int i = 0; i < P::kCount * P::kSteps; ++i)
            codes[part][i / P::kSteps][i % P::kSteps][v] = expanded[i];
      }
    }
  }
};

template <Scheme kScheme>
LATHE_INLINE Bits codes_of(const ExpandedBlock<kScheme>& block, int part, int pass, int i, int v) {
  return block.codes[part][pass][i][v];
}

LATHE_INLINE Bits broadcast(const void* word) { return as_bits(splat(load<float>(word))); }

// Far enough to cover the latency of memory at the rate of one core.
constexpr int64_t kBlockPrefetchBytes = 2048;

// Adds block `index` of a chunk to `sums`. With kPrefetches, it prefetches the panel ahead of `block`.
template <Scheme kScheme, int kRows, bool kPrefetches, class Block>
LATHE_INLINE void multiply_block(const Block& block, const BlockFactors<kScheme>& factors,
                                 const InputChunk* x, int index, Vec (*sums)[kBlockVectors]) {
  using P = Passes<kScheme>;
  constexpr int kParts = kScheme.width / kPartWidth, kPartBytes = sizeof(Block) / kParts;
  Ints totals[kRows][kBlockVectors] = {};
  LATHE_KEEP_LOOP for (int part = 0; part < kParts; ++part) {
    const int in_chunk = index * kParts + part;
    if constexpr (kPrefetches) {
      const char* ahead = reinterpret_cast<const char*>(&block) + part * kPartBytes + kBlockPrefetchBytes;
      LATHE_UNROLL for (int i = 0; i < kPartBytes; i += 64) prefetch_to_l2(ahead + i);
    }
    LATHE_UNROLL for (int pass = 0; pass < P::kCount; ++pass) {
      Bits dots[kRows][kBlockVectors];
      LATHE_UNROLL for (int i = 0; i < P::kSteps; ++i) {
        Bits codes[kBlockVectors];
        LATHE_UNROLL for (int v = 0; v < kBlockVectors; ++v) codes[v] = codes_of(block, part, pass, i, v);
        LATHE_UNROLL for (int r = 0; r < kRows; ++r) {
          const Bits inputs = broadcast(x[r].codes + in_chunk * kPartWidth + 4 * P::step(pass, i));
          LATHE_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
            if (i == 0)
              dots[r][v] = P::is_centered(pass) ? broadcast(x[r].sums + P::start(in_chunk, pass)) : Bits{};
            add_products(dots[r][v], codes[v], inputs);
          }
        }
      }
      LATHE_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
        const Bits multiplier = kParts > 1 ? factors.multipliers[part * P::kCount + pass][v]
                                           : constant_multiplier(1 << P::shift(pass));
        LATHE_UNROLL for (int r = 0; r < kRows; ++r) totals[r][v] += multiplied(dots[r][v], multiplier);
      }
    }
  }
  LATHE_UNROLL for (int r = 0; r < kRows; ++r) {
    const Vec scale = splat(x[r].scales[index]);
    LATHE_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      Vec sum = fma(to_floats(totals[r][v]), factors.scales[v] * scale, sums[r][v]);
      if constexpr (kScheme.has_offsets && kParts > 1) {
        Ints excess{};
        LATHE_UNROLL for (int i = 0; i < 4; ++i) excess +=
            multiply_short_pairs(factors.offset_pairs[i][v], broadcast(x[r].sums + i));
        sum = fma(to_floats(excess), factors.offsets[v] * scale, sum);
      } else if constexpr (kScheme.has_offsets) {
        sum = fma(as_floats(broadcast(x[r].sums + index)), factors.offsets[v], sum);
      }
      sums[r][v] = sum;
    }
  }
}

}  // namespace
}  // namespace lathe::cpu
