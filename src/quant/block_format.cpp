#include "quant/block_format.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "quant/block_codecs.h"
#include "quant/encode/encoder.h"

namespace lathe {
namespace {

template <class Codec>
void unpack_blocks(const void* blocks, int64_t count, float* values) {
  const auto* block = static_cast<const uint8_t*>(blocks);
  for (; count > 0; count -= Codec::kWidth, block += Codec::kBytes, values += Codec::kWidth) {
    for (int group = 0; group < Codec::kWidth; group += Codec::kGroup) {
      const float scale = Codec::scale(block, group), offset = Codec::offset(block, group);
      for (int i = group; i < group + Codec::kGroup; ++i)
        values[i] = scale * static_cast<float>(Codec::code(block, i)) - offset;
    }
  }
}

template <DType kType>
void encode_floats(const float* values, const float*, int64_t count, void* blocks) {
  convert(blocks, kType, values, DType::f32, count);
}

template <class Codec>
constexpr BlockFormat format_row(BlockType type, std::string_view name, int32_t gguf_type,
                                 decltype(BlockFormat::encode) encode = nullptr) {
  return {type, name, gguf_type, Codec::kWidth, Codec::kBytes, unpack_blocks<Codec>, encode};
}

constexpr std::array kBlockFormats = {
    format_row<codec::Q8_0>(BlockType::q8_0, "Q8_0", 8, encode_blocks<BlockType::q8_0>),
    format_row<codec::Q4_0>(BlockType::q4_0, "Q4_0", 2, encode_blocks<BlockType::q4_0>),
    format_row<codec::Q4_1>(BlockType::q4_1, "Q4_1", 3, encode_blocks<BlockType::q4_1>),
    format_row<codec::Q5_0>(BlockType::q5_0, "Q5_0", 6, encode_blocks<BlockType::q5_0>),
    format_row<codec::Q5_1>(BlockType::q5_1, "Q5_1", 7, encode_blocks<BlockType::q5_1>),
    format_row<codec::Q4_K>(BlockType::q4_k, "Q4_K", 12, encode_blocks<BlockType::q4_k>),
    format_row<codec::Q5_K>(BlockType::q5_k, "Q5_K", 13, encode_blocks<BlockType::q5_k>),
    format_row<codec::Q6_K>(BlockType::q6_k, "Q6_K", 14, encode_blocks<BlockType::q6_k>),
    format_row<codec::IQ4_NL>(BlockType::iq4_nl, "IQ4_NL", 20, encode_blocks<BlockType::iq4_nl>),
    format_row<codec::IQ4_XS>(BlockType::iq4_xs, "IQ4_XS", 23, encode_blocks<BlockType::iq4_xs>),
    format_row<codec::MXFP4>(BlockType::mxfp4, "MXFP4", 39, encode_blocks<BlockType::mxfp4>),
    format_row<codec::Q4_ZP>(BlockType::q4_zp, "Q4_ZP", -1),
    format_row<codec::FP8>(BlockType::fp8, "FP8", -1),
    format_row<codec::F32>(BlockType::f32, "F32", 0, encode_floats<DType::f32>),
    format_row<codec::F16>(BlockType::f16, "F16", 1, encode_floats<DType::f16>),
    format_row<codec::BF16>(BlockType::bf16, "BF16", 30, encode_floats<DType::bf16>),
};
static_assert(std::ranges::all_of(kBlockFormats, [](const BlockFormat& format) {
  return &format == &kBlockFormats[static_cast<size_t>(format.type)];
}));

}  // namespace

std::span<const BlockFormat> block_formats() { return kBlockFormats; }

const BlockFormat& block_format(BlockType type) { return kBlockFormats[static_cast<size_t>(type)]; }

const BlockFormat& block_format(DType type) {
  switch (type) {
    case DType::f32: return block_format(BlockType::f32);
    case DType::f16: return block_format(BlockType::f16);
    case DType::bf16: return block_format(BlockType::bf16);
    case DType::int8: return block_format(BlockType::q8_0);
    case DType::int4: return block_format(BlockType::q4_0);
    default: fail("no block format holds {}", name_of(type));
  }
}

const BlockFormat* find_block_format(std::string_view name) {
  const auto found = std::ranges::find(kBlockFormats, name, &BlockFormat::name);
  return found == kBlockFormats.end() ? nullptr : &*found;
}

const BlockFormat* find_gguf_format(int64_t gguf_type) {
  const auto found = std::ranges::find(kBlockFormats, gguf_type, &BlockFormat::gguf_type);
  return gguf_type < 0 || found == kBlockFormats.end() ? nullptr : &*found;
}

void unpack_row(const BlockFormat& format, const void* blocks, int64_t cols, const int32_t* order,
                float* values) {
  if (!order) return format.unpack(blocks, cols, values);
  constexpr int64_t kPart = 256;  // a multiple of every block's width
  float part[kPart];
  for (int64_t first = 0; first < cols; first += kPart) {
    const int64_t count = std::min(kPart, cols - first);
    format.unpack(static_cast<const char*>(blocks) + format.row_bytes(first), count, part);
    for (int64_t i = 0; i < count; ++i) values[order[first + i]] = part[i];
  }
}

}  // namespace lathe
