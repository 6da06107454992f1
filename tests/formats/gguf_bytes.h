#pragma once

#include <string>
#include <vector>

#include "core/little_endian.h"

// The bytes of GGUF files, written out apart from Lathe's writer so that they can be wrong.
namespace lathe::gguf_bytes {

inline std::string text(const std::string& value) { return bytes_of<uint64_t>(value.size()) + value; }

inline std::string key(const std::string& name, uint32_t type, const std::string& value) {
  return text(name) + bytes_of(type) + value;
}

inline std::string list(uint32_t type, uint64_t count, const std::string& items) {
  return bytes_of(type) + bytes_of(count) + items;
}

// The innermost axis comes first.
inline std::string tensor(const std::string& name, const std::vector<uint64_t>& axes, uint32_t type,
                          uint64_t offset) {
  std::string bytes = text(name) + bytes_of(static_cast<uint32_t>(axes.size()));
  for (const uint64_t length : axes) bytes += bytes_of(length);
  return bytes + bytes_of(type) + bytes_of(offset);
}

inline std::string file(const std::vector<std::string>& keys, const std::vector<std::string>& tensors,
                        const std::string& data, uint32_t version = 3) {
  std::string bytes =
      "GGUF" + bytes_of(version) + bytes_of<uint64_t>(tensors.size()) + bytes_of<uint64_t>(keys.size());
  for (const std::string& one : keys) bytes += one;
  for (const std::string& one : tensors) bytes += one;
  bytes.resize((bytes.size() + 31) / 32 * 32);
  return bytes + data;
}

}  // namespace lathe::gguf_bytes
