#pragma once

#include <cstdint>
#include <string_view>

// Random numbers are pure functions of a key, so no state has to be saved, shared or replayed.
namespace lathe {

// SplitMix64's finaliser: every input bit moves about half of the output bits.
constexpr uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// random_bits(seed, step, sample...) gives independent bits for each distinct list of counters.
template <class... Counters>
constexpr uint64_t random_bits(uint64_t key, Counters... counters) {
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
  ((key = scramble(scramble(key + kGolden) + static_cast<uint64_t>(counters))), ...);
  return key;
}

// In [0, 1).
constexpr double to_uniform(uint64_t bits) { return static_cast<double>(bits >> 11) * 0x1p-53; }

uint64_t hash_text(std::string_view text);

// Elements [first, first + count) of the key's endless sequence; `first` is even.
void fill_normal(float* out, int64_t first, int64_t count, uint64_t key, float stddev);
void fill_uniform(float* out, int64_t first, int64_t count, uint64_t key, float bound);

// Element `index` of a shuffle of [0, size), in constant time and memory.
int64_t shuffled(int64_t index, int64_t size, uint64_t key);

}  // namespace lathe
