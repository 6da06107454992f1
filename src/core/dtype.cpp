#include "core/dtype.h"

#include <cmath>
#include <cstring>

#include "core/error.h"

namespace lathe {
namespace {

bool is_float(DType type) { return type == DType::f32 || type == DType::bf16 || type == DType::f16; }

template <class From, class To, class Function>
void convert_each(void* to, const void* from, int64_t count, Function function) {
  for (int64_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, static_cast<const char*>(from) + i * sizeof(From), sizeof(From));
    const To result = function(value);
    std::memcpy(static_cast<char*>(to) + i * sizeof(To), &result, sizeof(To));
  }
}

template <class From, class Widen>
void convert_from(void* to, DType to_type, const void* from, int64_t count, Widen widen) {
  if (to_type == DType::f32) {
    convert_each<From, float>(to, from, count, widen);
  } else if (to_type == DType::bf16) {
    convert_each<From, uint16_t>(to, from, count, [&](From x) { return float_to_bf16(widen(x)); });
  } else {
    convert_each<From, uint16_t>(to, from, count, [&](From x) { return float_to_f16(widen(x)); });
  }
}

}  // namespace

std::string_view name_of(DType type) {
  switch (type) {
    case DType::f32: return "f32";
    case DType::bf16: return "bf16";
    case DType::int8: return "int8";
    case DType::int4: return "int4";
    case DType::e4m3: return "fp8";
    case DType::e5m2: return "e5m2";
    case DType::f16: return "fp16";
    case DType::i32: return "i32";
    case DType::blocks: return "blocks";
  }
  return "?";
}

void fail_block_size(DType type) {
  fail("size_of: {} is stored in blocks, so an element has no size", name_of(type));
}

void fail_element_type(DType type) { fail("a tensor of type {} was read as another type", name_of(type)); }

float f16_to_float(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000u} << 16;
  const uint32_t magnitude = bits & 0x7fffu;
  if (magnitude >= 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | (magnitude << 13));
  const float value = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24f
                                        : std::bit_cast<float>((magnitude << 13) + (112u << 23));
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(value));
}

uint16_t float_to_f16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7e00;
  if (magnitude >= 65520.0f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24f));
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (112u << 23);
  return sign | ((bits + 0xfff + ((bits >> 13) & 1)) >> 13);
}

float round_to(DType type, float value) {
  if (type == DType::bf16) return bf16_to_float(float_to_bf16(value));
  if (type == DType::f16) return f16_to_float(float_to_f16(value));
  return value;
}

void convert(void* to, DType to_type, const void* from, DType from_type, int64_t count) {
  if (count == 0) return;
  if (to_type == from_type) {
    std::memcpy(to, from, count * size_of(to_type));
  } else if (!is_float(to_type) || !is_float(from_type)) {
    fail("convert: cannot turn {} into {}", name_of(from_type), name_of(to_type));
  } else if (from_type == DType::f32) {
    convert_from<float>(to, to_type, from, count, [](float x) { return x; });
  } else if (from_type == DType::bf16) {
    convert_from<uint16_t>(to, to_type, from, count, [](uint16_t x) { return bf16_to_float(x); });
  } else {
    convert_from<uint16_t>(to, to_type, from, count, [](uint16_t x) { return f16_to_float(x); });
  }
}

}  // namespace lathe
