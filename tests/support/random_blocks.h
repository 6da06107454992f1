#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "core/random.h"
#include "quant/block_format.h"

namespace lathe {

// `count` weights in random bytes, apart from the scales. Those make each block's largest weight about 1/4.
inline std::string random_blocks(const BlockFormat& format, int64_t count, uint64_t key) {
  std::string bytes(format.row_bytes(count), 0);
  std::vector<float> values(format.width);
  if (format.width == 1) {
    values.resize(count);
    fill_normal(values.data(), 0, count, key, 0.1f);
    format.encode(values.data(), nullptr, count, bytes.data());
    return bytes;
  }
  using enum BlockType;
  const BlockType type = format.type;
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(random_bits(key, i));
  for (size_t at = 0; at < bytes.size(); at += format.bytes) {
    char* block = &bytes[at];
    const auto put = [&](int offset, DType dtype, float value) {
      convert(block + offset, dtype, &value, DType::f32, 1);
    };
    const float mantissa = 1 + static_cast<float>(random_bits(key + 1, at) % 1024) / 1024;
    const float other = static_cast<float>(random_bits(key + 2, at) % 17);
    const auto set_scale = [&](float scale) {
      if (type == mxfp4) {
        block[0] = static_cast<char>(127 + std::ilogb(scale));
        return;
      }
      put(type == q6_k ? 208 : 0, type == fp8 ? DType::f32 : DType::f16, scale);
      if (type == q4_zp) put(2, DType::f16, other);
      if (type == q4_1 || type == q5_1 || type == q4_k || type == q5_k)
        put(2, DType::f16, scale * (other - 8));
    };
    for (int i = 4; type == fp8 && i < format.bytes; ++i)
      block[i] = (block[i] & 0x7f) == 0x7f ? '\1' : block[i];
    set_scale(1);
    format.unpack(block, format.width, values.data());
    float largest = 1;
    for (const float value : values) largest = std::max(largest, std::abs(value));
    set_scale((type != mxfp4 && at % 3 == 0 ? -0.2f : 0.2f) * mantissa / largest);
  }
  return bytes;
}

}  // namespace lathe
