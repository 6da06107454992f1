#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "core/dtype.h"

// The table of block formats. A row of a matrix is a whole number of blocks, one after another, and a block
// has the bytes that it has in a GGUF file. block_codecs.h describes them.
namespace lathe {

// In the order of the table. It is never stored.
enum class BlockType : uint8_t {
  q8_0,
  q4_0,
  q4_1,
  q5_0,
  q5_1,
  q4_k,
  q5_k,
  q6_k,
  iq4_nl,
  iq4_xs,
  mxfp4,
  // These two hold other tools' safetensors without rounding: GPTQ's and AWQ's, and FP8 ones.
  q4_zp,
  fp8,
  // Blocks of one weight, for a floating-point piece of a matrix whose other pieces are quantized.
  f32,
  f16,
  bf16,
};

struct BlockFormat {
  BlockType type;
  std::string_view name;  // as GGUF spells it, such as Q4_K
  int32_t gguf_type;      // negative if GGUF has none
  int64_t width, bytes;   // the weights and the bytes of one block
  // `count` is a number of weights, and a multiple of `width`. Blocks need not be aligned.
  void (*unpack)(const void* blocks, int64_t count, float* values);
  // Null if Lathe does not write the format. `importance` weighs each value's squared error, and may be null.
  void (*encode)(const float* values, const float* importance, int64_t count, void* blocks) = nullptr;

  constexpr int64_t row_bytes(int64_t cols) const { return cols / width * bytes; }
};

std::span<const BlockFormat> block_formats();
const BlockFormat& block_format(BlockType type);
// The row of f32, f16 or bf16, and Q8_0 and Q4_0 for int8 and int4.
const BlockFormat& block_format(DType type);
// These are null if the table has no such row.
const BlockFormat* find_block_format(std::string_view name);
const BlockFormat* find_gguf_format(int64_t gguf_type);

// Unpacks a row of a matrix. With an `order`, element j of the blocks goes to values[order[j]].
void unpack_row(const BlockFormat& format, const void* blocks, int64_t cols, const int32_t* order,
                float* values);

}  // namespace lathe
