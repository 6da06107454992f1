#pragma once

#include <cstdint>

#include "quant/block_format.h"
#include "quant/encode/grid.h"

// Writes block formats. Scales and codes are chosen apart, so that GPTQ can round in between, and so that a
// merged weight can keep the scales of its base.
namespace lathe {

struct BlockEncoder {
  static constexpr int kWidestBlock = 256;

  int width, bytes, group;  // of a block, and the weights in it that share a grid
  Levels levels;
  // Writes a block's scales and offsets, from the groups that it consists of.
  void (*fit)(std::span<const WeightGroup> groups, const Levels& levels, uint8_t* block);
  // Writes its codes, from indices of levels.
  void (*pack)(const uint8_t* indices, uint8_t* block);
  // That of weight `i`.
  Grid (*grid)(const uint8_t* block, int i);

  // These take `count` weights, in whole blocks. `importance` weighs their squared errors, and may be null.
  // Throws InputError if a weight is not finite, or too large for the format's scales.
  void fit_scales(const float* weights, const float* importance, int64_t count, void* blocks) const;
  // To the nearest values that the scales in `blocks` allow.
  void round(const float* weights, int64_t count, void* blocks) const;
};

// For GGUF's quantized formats.
const BlockEncoder& encoder_of(BlockType type);

template <BlockType kType>
void encode_blocks(const float* weights, const float* importance, int64_t count, void* blocks) {
  encoder_of(kType).fit_scales(weights, importance, count, blocks);
  encoder_of(kType).round(weights, count, blocks);
}

}  // namespace lathe
