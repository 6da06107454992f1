#include "core/os/terminal.h"

#include <fmt/format.h>

#include <cstdint>

namespace lathe {

std::string escape_controls(std::string_view text) {
  std::string shown;
  for (size_t at = 0; at < text.size(); ++at) {
    // U+0080 to U+009F are controls too. In UTF-8 their code is the second byte.
    const bool is_wide = text[at] == '\xc2' && at + 1 < text.size() && (text[at + 1] & 0xe0) == 0x80;
    const auto code = static_cast<uint8_t>(text[at += is_wide]);
    if (is_wide || code == 0x7f || (code < ' ' && code != '\n' && code != '\t')) {
      shown += fmt::format("\\u{:04x}", code);
    } else {
      shown += text[at];
    }
  }
  return shown;
}

std::string_view cut_to_columns(std::string_view text, size_t columns) {
  size_t used = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<uint8_t>(text[at]);
    used += byte < 0x80 ? 1 : byte < 0xc0 ? 0 : 2;
    if (used > columns) return text.substr(0, at);
  }
  return text;
}

}  // namespace lathe
