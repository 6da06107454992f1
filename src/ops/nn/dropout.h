#pragma once

#include <cstdint>
#include <string_view>

#include "ops/operands.h"

namespace lathe {

// Works on uint32_t and on vectors of it. Static, so that a copy built for one instruction set is never
// linked into code for another.
template <class Bits>
static constexpr Bits mix32(Bits x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// An element is dropped if these bits are below the threshold.
template <class Bits>
static constexpr Bits dropout_bits(uint32_t stream, Bits column) {
  return mix32((column * 0x9e3779b9u) ^ stream);
}

// One row's mask.
struct DropoutMask {
  uint32_t stream = 0;
  uint32_t threshold = 0;
  float kept = 1;  // what surviving elements are multiplied by
  uint32_t first_column = 0;
};

// Masks are never stored: forward, backward and recomputation derive the same one from the row's key,
// which hashes (seed, step, sample, position).
struct Dropout {
  float rate = 0;
  uint32_t salt = 0;  // tells one op's masks from another's
  // Where a tensor rank's own heads or columns start, so that masks do not depend on the layout.
  uint32_t first_part = 0, first_column = 0;

  constexpr explicit operator bool() const { return rate > 0; }

  // `part` is the attention head or the LoRA slice.
  constexpr DropoutMask mask(uint32_t row_key, uint32_t part = 0) const {
    return {mix32(row_key ^ mix32(mix32(salt) + first_part + part)), static_cast<uint32_t>(rate * 0x1p32),
            1 / (1 - rate), first_column};
  }
};

constexpr float dropout_factor(const DropoutMask& mask, uint32_t column) {
  return dropout_bits(mask.stream, mask.first_column + column) < mask.threshold ? 0 : mask.kept;
}

// Its own backward.
struct DropoutOp {
  Dropout dropout;

  static constexpr std::string_view kName = "dropout";
  template <class T>
  struct Operands {
    Reuse<T> x;
    DropoutKeys<T> row_keys;
    Written<T> y;
  };
};

}  // namespace lathe
