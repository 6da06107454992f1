#include "quant/encode/merge.h"

#include <algorithm>
#include <cmath>

#include "core/random.h"
#include "quant/encode/encoder.h"

namespace lathe {
namespace {

// Rounds one block stochastically. Returns the squared error that is to be expected.
float round_stochastically(const BlockEncoder& encoder, const float* weights, uint64_t key, uint8_t* block) {
  const Levels& levels = encoder.levels;
  uint8_t indices[BlockEncoder::kWidestBlock];
  float expected = 0;
  for (int i = 0; i < encoder.width; ++i) {
    const Grid grid = encoder.grid(block, i);
    const float level = grid.level_of(weights[i]);
    const int nearest = levels.nearest(level);
    const int other = std::clamp(nearest + (level > levels.at(nearest) ? 1 : -1), 0, levels.count() - 1);
    const float near_error = std::abs(weights[i] - grid.weight_of(levels.at(nearest)));
    const float far_error = std::abs(weights[i] - grid.weight_of(levels.at(other)));
    const bool moves = to_uniform(random_bits(key, i)) * (near_error + far_error) < near_error;
    indices[i] = static_cast<uint8_t>(moves ? other : nearest);
    expected += near_error * far_error;
  }
  encoder.pack(indices, block);
  return expected;
}

float squared_distance(const float* a, const float* b, int count) {
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
  return sum;
}

}  // namespace

void merge_into_blocks(const BlockFormat& format, const float* weights, int64_t count, uint64_t key,
                       void* blocks) {
  const BlockEncoder& encoder = encoder_of(format.type);
  auto* block = static_cast<uint8_t*>(blocks);
  float unpacked[BlockEncoder::kWidestBlock];
  uint8_t refitted[BlockEncoder::kWidestBlock];
  for (; count > 0; count -= encoder.width, weights += encoder.width, block += encoder.bytes) {
    format.unpack(block, encoder.width, unpacked);
    if (std::equal(weights, weights + encoder.width, unpacked)) continue;
    const float update = squared_distance(weights, unpacked, encoder.width);
    const float kept_error = round_stochastically(encoder, weights, random_bits(key, count), block);
    // An update as large as the rounding errors survives new scales, and may have left the old ones' range.
    if (2 * update < kept_error) continue;
    format.encode(weights, nullptr, encoder.width, refitted);
    format.unpack(refitted, encoder.width, unpacked);
    if (squared_distance(weights, unpacked, encoder.width) < std::min(kept_error, update))
      std::copy_n(refitted, encoder.bytes, block);
  }
}

}  // namespace lathe
