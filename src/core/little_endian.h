#pragma once

#include <bit>
#include <cstring>
#include <string>

namespace lathe {

static_assert(std::endian::native == std::endian::little);

template <class Number>
std::string bytes_of(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// `bytes` need not be aligned.
template <class Number>
Number number_at(const char* bytes) {
  Number value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

}  // namespace lathe
