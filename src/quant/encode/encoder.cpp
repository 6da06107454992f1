#include "quant/encode/encoder.h"

#include <array>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "quant/block_codecs.h"
#include "quant/encode/scales.h"

namespace lathe {
namespace {

// The reverse of codec::nibble_at().
void pack_nibbles(const uint8_t* indices, int count, int span, uint8_t* to) {
  for (int first = 0; first < count; first += 2 * span, to += span) {
    for (int i = 0; i < span; ++i) to[i] = (indices[first + i] & 15) | indices[first + span + i] << 4;
  }
}

template <int kAt, int kCount = 32, int kSpan = 16>
void pack_four_bits(const uint8_t* indices, uint8_t* block) {
  pack_nibbles(indices, kCount, kSpan, block + kAt);
}

template <int kAt>
void pack_five_bits(const uint8_t* indices, uint8_t* block) {
  uint32_t high = 0;
  for (int i = 0; i < 32; ++i) high |= static_cast<uint32_t>(indices[i] >> 4) << i;
  std::memcpy(block + kAt, &high, sizeof high);
  pack_nibbles(indices, 32, 16, block + kAt + 4);
}

void pack_q8_0(const uint8_t* indices, uint8_t* block) {
  for (int i = 0; i < 32; ++i) block[2 + i] = static_cast<uint8_t>(indices[i] - 127);
}

void pack_q5_k(const uint8_t* indices, uint8_t* block) {
  std::fill_n(block + 16, 32, 0);
  for (int i = 0; i < 256; ++i) block[16 + i % 32] |= indices[i] >> 4 << i / 32;
  pack_nibbles(indices, 256, 32, block + 48);
}

void pack_q6_k(const uint8_t* indices, uint8_t* block) {
  pack_nibbles(indices, 256, 64, block);
  std::fill_n(block + 128, 64, 0);
  for (int i = 0; i < 256; ++i) block[128 + i / 128 * 32 + i % 32] |= indices[i] >> 4 << (i / 32 % 4 * 2);
}

// E2M1 has a sign bit, so its codes are not in rising order.
void pack_mxfp4(const uint8_t* indices, uint8_t* block) {
  uint8_t codes[32];
  for (int i = 0; i < 32; ++i) codes[i] = indices[i] < 7 ? 15 - indices[i] : indices[i] - 7;
  pack_nibbles(codes, 32, 16, block + 1);
}

constexpr auto kIq4Levels = [] {
  std::array<float, 16> levels{};
  for (int i = 0; i < 16; ++i) levels[i] = static_cast<float>(codec::iq4_level(i));
  return levels;
}();
constexpr std::array<float, 15> kFp4Levels{-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12};

template <class Codec>
constexpr BlockEncoder make_encoder(Levels levels, decltype(BlockEncoder::fit) fit,
                                    decltype(BlockEncoder::pack) pack) {
  return {Codec::kWidth, Codec::kBytes, Codec::kGroup, levels, fit, pack, [](const uint8_t* block, int i) {
            return Grid{Codec::scale(block, i), Codec::offset(block, i)};
          }};
}

// In the order of BlockType.
constexpr std::array kEncoders = {
    make_encoder<codec::Q8_0>({-127, 127}, fit_largest, pack_q8_0),
    make_encoder<codec::Q4_0>({-8, 7}, fit_one_scale, pack_four_bits<2>),
    make_encoder<codec::Q4_1>({0, 15}, fit_scale_and_minimum, pack_four_bits<4>),
    make_encoder<codec::Q5_0>({-16, 15}, fit_one_scale, pack_five_bits<2>),
    make_encoder<codec::Q5_1>({0, 31}, fit_scale_and_minimum, pack_five_bits<4>),
    make_encoder<codec::Q4_K>({0, 15}, fit_k_scales, pack_four_bits<16, 256, 32>),
    make_encoder<codec::Q5_K>({0, 31}, fit_k_scales, pack_q5_k),
    make_encoder<codec::Q6_K>({-32, 31}, fit_q6_k_scales, pack_q6_k),
    make_encoder<codec::IQ4_NL>({-127, 113, kIq4Levels}, fit_one_scale, pack_four_bits<2>),
    make_encoder<codec::IQ4_XS>({-127, 113, kIq4Levels}, fit_iq4_xs_scales, pack_four_bits<8, 256, 16>),
    make_encoder<codec::MXFP4>({-12, 12, kFp4Levels}, fit_exponent, pack_mxfp4),
};

}  // namespace

const BlockEncoder& encoder_of(BlockType type) {
  if (static_cast<size_t>(type) >= kEncoders.size())
    fail("{} has no grids to round to", block_format(type).name);
  return kEncoders[static_cast<size_t>(type)];
}

void BlockEncoder::fit_scales(const float* weights, const float* importance, int64_t count,
                              void* blocks) const {
  // No scale then passes the range of f16.
  constexpr float kLargest = 32768;
  const float* end = weights + count;
  const float* bad = std::find_if(weights, end, [](float weight) { return !(std::abs(weight) <= kLargest); });
  if (bad != end) fail_input("a weight of {} cannot be quantized. Check the model's weights.", *bad);
  std::array<WeightGroup, kWidestBlock / 16> groups;
  auto* block = static_cast<uint8_t*>(blocks);
  for (int64_t first = 0; first < count; block += bytes) {
    for (int g = 0; g < width / group; ++g, first += group)
      groups[g] = WeightGroup(weights + first, importance ? importance + first : nullptr, group);
    fit(std::span(groups).first(width / group), levels, block);
  }
}

void BlockEncoder::round(const float* weights, int64_t count, void* blocks) const {
  uint8_t indices[kWidestBlock];
  auto* block = static_cast<uint8_t*>(blocks);
  for (; count > 0; count -= width, weights += width, block += bytes) {
    for (int first = 0; first < width; first += group) {
      const Grid own = grid(block, first);
      for (int i = first; i < first + group; ++i)
        indices[i] = static_cast<uint8_t>(levels.nearest(own.level_of(weights[i])));
    }
    pack(indices, block);
  }
}

}  // namespace lathe
