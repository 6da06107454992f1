#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>

#include "core/os/files.h"

namespace lathe {

// A file or a pipe, read a block at a time. gzip and zstd are detected and decompressed. A file that expands
// far more than real data does is refused.
class ByteStream {
 public:
  explicit ByteStream(const Path& path);
  ~ByteStream();

  // Appends `count` bytes, or the rest if that is less. False in that case.
  bool read(std::string& bytes, size_t count);
  // Counts the bytes before decompression.
  int64_t bytes_read() const { return bytes_read_; }

  class Codec;

 private:
  bool fill();
  bool is_swollen() const;
  void check_growth();

  std::string name_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::unique_ptr<Codec> codec_;
  std::string stored_;
  std::string_view unread_;  // of stored_
  int64_t bytes_read_ = 0, bytes_given_ = 0;
  bool has_looked_ahead_ = false;
};

}  // namespace lathe
