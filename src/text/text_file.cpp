#include "text/text_file.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "core/error.h"
#include "formats/repository_files.h"
#include "text/utf8.h"

namespace lathe {
namespace {

using namespace std::string_view_literals;

void refuse_binary_formats(const Path& path, std::string_view bytes) {
  constexpr std::pair<std::string_view, const char*> kSignatures[] = {
      {"\xfd\x37zXZ", "is compressed with xz. Unpack it, or pack it with gzip or zstd."},
      {"PK\x03\x04", "is a zip archive or a spreadsheet. Unpack it, or save the rows as CSV or JSONL."},
      {"BZh91AY&SY", "is compressed with bzip2. Unpack it, or pack it with gzip or zstd."},
      {"\xff\xff\xff\xff", "looks like an Arrow file. Save the rows as JSONL."},
      {"PAR1\x15", "is a Parquet file. Save the rows as JSONL."}};
  for (const auto& [signature, advice] : kSignatures) {
    if (bytes.starts_with(signature)) fail_input("{}: {}", path.string(), advice);
  }
  constexpr size_t kTarMarkAt = 257;
  if (bytes.size() > kTarMarkAt && bytes[kTarMarkAt - 1] == 0 &&
      bytes.substr(kTarMarkAt).starts_with("ustar"))
    fail_input("{}: is a tar archive. Unpack it, and name its folder.", path.string());
  refuse_lfs_pointer(path, bytes);
}

// Null for UTF-8. Without a mark, UTF-16 shows by the zero halves of its first characters.
const char* wide_encoding_of(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
  if (bytes.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
  const auto narrow_at = [&](size_t at) {
    return bytes.size() >= 4 && bytes[at] != 0 && bytes[at + 2] != 0 && bytes[1 - at] == 0 &&
           bytes[3 - at] == 0;
  };
  if (bytes.starts_with("\xFF\xFE") || narrow_at(0)) return "UTF-16LE";
  if (bytes.starts_with("\xFE\xFF") || narrow_at(1)) return "UTF-16BE";
  return nullptr;
}

void unify_line_ends(std::string& text) {
  size_t out = text.find('\r');
  if (out == text.npos) return;
  for (size_t in = out; in < text.size(); ++in) {
    const bool is_return = text[in] == '\r';
    text[out++] = is_return ? '\n' : text[in];
    in += is_return && text[in + 1] == '\n';
  }
  text.resize(out);
}

}  // namespace

TextStream::TextStream(const Path& path) : name_(path.string()), stream_(path) {}

std::string TextStream::read(size_t bytes) {
  std::string text = std::exchange(broken_off_, {});
  has_ended_ = !stream_.read(text, bytes);
  const bool is_start = !std::exchange(has_started_, true);
  if (is_start) examine_start(text);
  if (wide_encoding_) {
    text = to_utf8(text);
  } else if (!has_ended_) {
    broken_off_ = text.substr(text.size() - incomplete_utf8_tail(text));
    text.resize(text.size() - broken_off_.size());
  }
  if (is_start) text.erase(0, text.size() - without_bom(text).size());
  if (std::exchange(after_return_, text.ends_with('\r')) && text.starts_with('\n')) text.erase(0, 1);
  unify_line_ends(text);
  if (const auto at = find_invalid_utf8(text)) {
    fail_input(
        "{}:{}: byte 0x{:02X} is not valid UTF-8. Save the file as UTF-8 (from Windows text: "
        "iconv -f cp1252 -t utf-8).",
        name_, line_after(std::string_view(text).substr(0, *at)), static_cast<uint8_t>(text[*at]));
  }
  line_ = line_after(text);
  return text;
}

void TextStream::examine_start(std::string_view bytes) {
  refuse_binary_formats(name_, bytes);
  wide_encoding_ = wide_encoding_of(bytes);
  if (!wide_encoding_) return;
  iconv_t converter = ::iconv_open("UTF-8", wide_encoding_);
  if (reinterpret_cast<intptr_t>(converter) == -1)
    fail_input("{}: this system cannot convert {}. Save the file as UTF-8.", name_, wide_encoding_);
  converter_.reset(converter, ::iconv_close);
}

std::string TextStream::to_utf8(std::string& bytes) {
  std::string text(bytes.size() / 2 * 3, '\0');  // two bytes become at most three
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  ::iconv(converter_.get(), &in, &in_left, &out, &out_left);
  const bool may_go_on = errno == EINVAL && !has_ended_;
  text.resize(text.size() - out_left);
  if (in_left > 0 && !may_go_on)
    fail_input("{}:{}: not valid {}. Save the file as UTF-8.", name_, line_after(text), wide_encoding_);
  broken_off_.assign(in, in_left);
  return text;
}

int64_t TextStream::line_after(std::string_view text) const {
  return line_ + std::count(text.begin(), text.end(), '\n');
}

std::string decode_text_file(const Path& path) {
  constexpr size_t kBlockBytes = 1 << 20;
  TextStream stream(path);
  std::string text;
  while (!stream.has_ended()) text += stream.read(kBlockBytes);
  return text;
}

}  // namespace lathe
