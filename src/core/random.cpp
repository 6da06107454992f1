#include "core/random.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

namespace lathe {

uint64_t hash_text(std::string_view text) {
  uint64_t hash = text.size();
  for (const char c : text) hash = random_bits(hash, static_cast<unsigned char>(c));
  return hash;
}

void fill_normal(float* out, int64_t first, int64_t count, uint64_t key, float stddev) {
  // The Box-Muller transform: two uniform numbers give two normal ones.
  for (int64_t i = 0; i < count; i += 2) {
    const uint64_t bits = random_bits(key, first + i);
    const float radius = stddev * std::sqrt(-2 * std::log(static_cast<float>((bits >> 40) + 1) * 0x1p-24f));
    const float angle = static_cast<float>(bits & 0xffffff) * (0x1p-23f * std::numbers::pi_v<float>);
    const float cosine = std::cos(angle), sine = std::sin(angle);
    out[i] = radius * cosine;
    if (i + 1 < count) out[i + 1] = radius * sine;
  }
}

void fill_uniform(float* out, int64_t first, int64_t count, uint64_t key, float bound) {
  for (int64_t i = 0; i < count; ++i) {
    out[i] = bound * static_cast<float>(2 * to_uniform(random_bits(key, first + i)) - 1);
  }
}

int64_t shuffled(int64_t index, int64_t size, uint64_t key) {
  // A Feistel network permutes the next power of four; a value past `size` is permuted again (cycle walking).
  constexpr int kRounds = 8;
  const int half =
      std::max<int>(3, (static_cast<int>(std::bit_width(static_cast<uint64_t>(size - 1))) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    for (int round = 0; round < kRounds; ++round) {
      const uint64_t right = value & mask;
      value = (right << half) | ((value >> half) ^ (random_bits(key, round, right) & mask));
    }
  } while (value >= static_cast<uint64_t>(size));
  return static_cast<int64_t>(value);
}

}  // namespace lathe
