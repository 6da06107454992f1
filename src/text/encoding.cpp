#include "text/encoding.h"

#include <iconv.h>

#include <array>
#include <cerrno>
#include <utility>

#include "core/error.h"

namespace lathe {

Utf8Converter::Utf8Converter(std::string encoding) : encoding_(std::move(encoding)) {
  iconv_t state = ::iconv_open("UTF-8", encoding_.c_str());
  if (reinterpret_cast<intptr_t>(state) == -1) {
    fail_input(
        "this system knows no encoding '{}'. 'iconv -l' lists the names for --encoding, such as "
        "windows-1252, "
        "latin1 and shift_jis.",
        encoding_);
  }
  state_.reset(state, ::iconv_close);
}

bool Utf8Converter::convert(std::string_view& bytes, std::string& text, bool is_last) {
  std::array<char, 16 << 10> buffer;
  // Returns iconv's error, or 0.
  const auto step = [&](char** in, size_t* in_left) {
    char* out = buffer.data();
    size_t out_left = buffer.size();
    const int error = ::iconv(state_.get(), in, in_left, &out, &out_left) == size_t(-1) ? errno : 0;
    text.append(buffer.data(), out);
    return error;
  };
  char* in = const_cast<char*>(bytes.data());  // which iconv only reads
  size_t in_left = bytes.size();
  int error = 0;
  while (in_left > 0 && (error = step(&in, &in_left)) == E2BIG) continue;
  bytes.remove_prefix(bytes.size() - in_left);
  if (!bytes.empty()) return error == EINVAL && !is_last;
  // Some encodings hold a letter back, in case an accent follows it.
  if (is_last) step(nullptr, nullptr);
  return true;
}

void refuse_as_utf8(const std::string& file, int64_t line, char byte) {
  fail_input(
      "{}:{}: byte 0x{:02X} is not valid UTF-8. Save the file as UTF-8, or name its encoding, as in "
      "--encoding windows-1252 for text from Windows in Western Europe and the Americas.",
      file, line, static_cast<uint8_t>(byte));
}

void refuse_as(const std::string& encoding, const std::string& file, int64_t line) {
  fail_input("{}:{}: not valid {}. Save the file as UTF-8, or name its encoding with --encoding.", file, line,
             encoding);
}

}  // namespace lathe
