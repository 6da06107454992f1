#pragma once

#include <optional>
#include <string>

#include "formats/compression.h"
#include "text/encoding.h"

namespace lathe {

// A file as valid UTF-8, without a byte-order mark and with "\n" line ends. Reads UTF-16 and UTF-32, gzip and
// zstd too.
class TextStream {
 public:
  // `encoding` is that of a file without a byte-order mark, as iconv names it.
  explicit TextStream(const Path& path, const std::string& encoding = {});

  // The whole characters of the next `bytes`, which is at least 32.
  std::string read(size_t bytes);
  bool has_ended() const { return has_ended_; }
  // Counts the bytes before decompression and decoding.
  int64_t bytes_read() const { return stream_.bytes_read(); }

 private:
  void examine_start(std::string_view bytes);
  std::string to_utf8(std::string_view bytes, Utf8Converter& converter);
  int64_t line_after(std::string_view text) const;

  std::string name_;
  ByteStream stream_;
  std::optional<Utf8Converter> converter_;
  std::string broken_off_;  // the first bytes of the next character
  int64_t line_ = 1;
  bool has_started_ = false, has_ended_ = false, after_return_ = false;
};

// Whether decoded text has a zero byte near its start.
bool looks_binary(std::string_view start);

// All of a TextStream.
std::string decode_text_file(const Path& path, const std::string& encoding = {});

}  // namespace lathe
