#include "quant/encode/encoder.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <map>
#include <vector>

#include "core/error.h"
#include "core/random.h"
#include "quant/encode/merge.h"

namespace lathe {
namespace {

// The most error of each format on normal weights, as a share of their standard deviation.
const std::map<BlockType, double> kMostErrors = {
    {BlockType::q8_0, 0.0056},  {BlockType::q4_0, 0.087},  {BlockType::q4_1, 0.079},
    {BlockType::q5_0, 0.043},   {BlockType::q5_1, 0.039},  {BlockType::q4_k, 0.075},
    {BlockType::q5_k, 0.038},   {BlockType::q6_k, 0.0185}, {BlockType::iq4_nl, 0.079},
    {BlockType::iq4_xs, 0.080}, {BlockType::mxfp4, 0.118}};

std::vector<float> normal_weights(int64_t count, uint64_t key, float stddev) {
  std::vector<float> weights(count);
  fill_normal(weights.data(), 0, count, key, stddev);
  return weights;
}

std::vector<uint8_t> encoded(const BlockFormat& format, const std::vector<float>& weights,
                             const float* importance = nullptr) {
  std::vector<uint8_t> blocks(format.row_bytes(std::ssize(weights)), 0xff);
  format.encode(weights.data(), importance, std::ssize(weights), blocks.data());
  return blocks;
}

std::vector<float> unpacked(const BlockFormat& format, const std::vector<uint8_t>& blocks) {
  std::vector<float> weights(blocks.size() / format.bytes * format.width);
  format.unpack(blocks.data(), std::ssize(weights), weights.data());
  return weights;
}

// Of every `stride`-th weight.
double rms_error(const std::vector<float>& a, const std::vector<float>& b, size_t stride = 1) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); i += stride) sum += std::pow(a[i] - b[i], 2);
  return std::sqrt(sum * static_cast<double>(stride) / static_cast<double>(a.size()));
}

const BlockFormat& any_encoded_format() { return block_format((*rc::gen::elementOf(kMostErrors)).first); }

TEST(Encoder, KeepsEachFormatsPrecisionAtAnyScale) {
  for (const auto& [type, most] : kMostErrors) {
    for (const float stddev : {0.02f, 1.0f, 500.0f}) {
      const std::vector<float> weights = normal_weights(1 << 15, 1, stddev);
      const BlockFormat& format = block_format(type);
      EXPECT_LT(rms_error(weights, unpacked(format, encoded(format, weights))) / stddev, most) << format.name;
    }
  }
}

TEST(Encoder, RoundsImportantWeightsMoreClosely) {
  const std::vector<float> weights = normal_weights(1 << 14, 2, 1);
  std::vector<float> importance(weights.size(), 1);
  for (size_t i = 0; i < importance.size(); i += 16) importance[i] = 100;
  for (const BlockType type : {BlockType::q4_k, BlockType::q5_0, BlockType::q6_k, BlockType::iq4_nl}) {
    const BlockFormat& format = block_format(type);
    EXPECT_LT(rms_error(weights, unpacked(format, encoded(format, weights, importance.data())), 16),
              0.8 * rms_error(weights, unpacked(format, encoded(format, weights)), 16))
        << format.name;
  }
}

TEST(Encoder, TakesConstantBlocksAndRefusesWhatIsNotFinite) {
  for (const auto& entry : kMostErrors) {
    const BlockFormat& format = block_format(entry.first);
    for (const float value : {0.0f, 1e-30f, 0.75f, -0.75f}) {
      const std::vector<float> weights(256, value);
      EXPECT_LT(rms_error(weights, unpacked(format, encoded(format, weights))), 0.005)
          << format.name << value;
    }
    EXPECT_THROW(encoded(format, std::vector<float>(256, NAN)), InputError);
    EXPECT_THROW(encoded(format, std::vector<float>(256, 1e9f)), InputError);
  }
}

RC_GTEST_PROP(Encoder, RoundingAgainChangesNoWeight, (uint64_t key)) {
  const BlockFormat& format = any_encoded_format();
  std::vector<float> weights = normal_weights(512, key, std::ldexp(1.0f, *rc::gen::inRange(-20, 6)));
  weights[key % 512] *= static_cast<float>(*rc::gen::inRange(1, 100));
  std::vector<uint8_t> blocks = encoded(format, weights);
  const std::vector<float> rounded = unpacked(format, blocks);
  encoder_of(format.type).round(rounded.data(), 512, blocks.data());
  RC_ASSERT(unpacked(format, blocks) == rounded);
}

RC_GTEST_PROP(MergeIntoBlocks, MovesOnlyTheWeightsThatChanged, (uint64_t key)) {
  const BlockFormat& format = any_encoded_format();
  std::vector<uint8_t> blocks = encoded(format, normal_weights(512, key, 1));
  std::vector<float> weights = unpacked(format, blocks);
  const size_t changed = key % 512;
  weights[changed] += 1e-3f;
  merge_into_blocks(format, weights.data(), 512, key, blocks.data());
  const std::vector<float> merged = unpacked(format, blocks);
  weights[changed] = merged[changed];
  RC_ASSERT(merged == weights);
}

TEST(MergeIntoBlocks, KeepsUpdatesOfAnySize) {
  constexpr int64_t kCount = 1 << 17;
  for (const BlockType type : {BlockType::q4_k, BlockType::q5_0, BlockType::q6_k, BlockType::iq4_nl}) {
    const BlockFormat& format = block_format(type);
    const std::vector<uint8_t> base = encoded(format, normal_weights(kCount, 3, 1));
    const std::vector<float> before = unpacked(format, base);
    for (const float size : {0.005f, 0.05f, 1.0f}) {
      const std::vector<float> update = normal_weights(kCount, 4, size);
      std::vector<float> wanted = before;
      for (int64_t i = 0; i < kCount; ++i) wanted[i] += update[i];
      std::vector<uint8_t> blocks = base;
      merge_into_blocks(format, wanted.data(), kCount, 5, blocks.data());
      const std::vector<float> after = unpacked(format, blocks);
      double kept = 0;
      for (int64_t i = 0; i < kCount; ++i)
        kept += (after[i] - before[i]) * update[i] / (size * size * kCount);
      // Weights at the ends of a grid cannot move outwards.
      EXPECT_NEAR(kept, 1, 0.15) << format.name << " " << size;
      EXPECT_LT(rms_error(after, wanted), 1.5 * kMostErrors.at(type) * std::hypot(1, size)) << format.name;
    }
  }
}

}  // namespace
}  // namespace lathe
