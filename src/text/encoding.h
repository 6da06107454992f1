#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace lathe {

// Converts a stream of bytes to UTF-8, through iconv.
class Utf8Converter {
 public:
  // Throws InputError if iconv does not know `encoding`.
  explicit Utf8Converter(std::string encoding);

  const std::string& encoding() const { return encoding_; }

  // Moves the whole characters at the start of `bytes` to the end of `text`. False if what is left is not
  // valid. Unless `is_last`, that may be the start of a character.
  bool convert(std::string_view& bytes, std::string& text, bool is_last);

 private:
  std::string encoding_;
  std::shared_ptr<void> state_;
};

// These throw InputError for the first byte of `file` that cannot be read, and name --encoding.
[[noreturn]] void refuse_as_utf8(const std::string& file, int64_t line, char byte);
[[noreturn]] void refuse_as(const std::string& encoding, const std::string& file, int64_t line);

}  // namespace lathe
