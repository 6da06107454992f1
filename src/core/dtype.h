#pragma once

#include <bit>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace lathe {

// int8 and int4 are weights in blocks with scales, and e4m3 and e5m2 are the two FP8 formats. `blocks` stands
// for any of the formats of quant/block_format.h, and whatever has that type also says which.
enum class DType : uint8_t { f32, bf16, f16, i32, int8, int4, e4m3, e5m2, blocks };

[[noreturn]] void fail_block_size(DType type);

// Of one element. Throws for the types that are stored in blocks.
constexpr int64_t size_of(DType type) {
  if (type == DType::int8 || type == DType::int4 || type == DType::blocks) fail_block_size(type);
  if (type == DType::e4m3 || type == DType::e5m2) return 1;
  return type == DType::bf16 || type == DType::f16 ? 2 : 4;
}

// Whether elements of `type` are T in memory. Integers also serve as the bits of the narrow floats.
template <class T>
constexpr bool is_stored_as(DType type) {
  if constexpr (std::is_same_v<T, float>) return type == DType::f32;
  if constexpr (std::is_same_v<T, int32_t> || std::is_same_v<T, uint32_t>) return type == DType::i32;
  if constexpr (std::is_same_v<T, uint16_t>) return type == DType::bf16 || type == DType::f16;
  return std::is_same_v<T, uint8_t> && (type == DType::e4m3 || type == DType::e5m2);
}

[[noreturn]] void fail_element_type(DType type);

// The spelling that --dtype uses.
std::string_view name_of(DType type);

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
inline uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return (bits >> 16) | 0x40;  // rounding could turn a NaN infinite
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

float f16_to_float(uint16_t bits);
uint16_t float_to_f16(float value);

// The nearest value that `type` holds.
float round_to(DType type, float value);

// Converts between floating-point types in host memory. Neither side needs to be aligned.
void convert(void* to, DType to_type, const void* from, DType from_type, int64_t count);

}  // namespace lathe
