#include "text/text_file.h"

#include <algorithm>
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
      {"\xff\xff\xff\xff",
       "looks like an Arrow file, which is read only as rows, and not through a pipe or gzip. Name the file "
       "itself."},
      {"ARROW1\0\0"sv,
       "is an Arrow file, which is read only as rows, and not through a pipe or gzip. Name the file itself."},
      {"PAR1\x15",
       "is a Parquet file, which is read only as rows, and not through a pipe or gzip. Name the file "
       "itself."},
      {"%PDF-", "is a PDF document. Extract its text, with pdftotext for example."},
      {"\xd0\xcf\x11\xe0", "is a Word or Excel document. Save it as text or as CSV."},
      {"SQLite format 3\0"sv, "is an SQLite database. Export the rows as CSV or JSON."}};
  for (const auto& [signature, advice] : kSignatures) {
    if (bytes.starts_with(signature)) fail_input("{}: {}", path.string(), advice);
  }
  constexpr size_t kTarMarkAt = 257;
  if (bytes.size() > kTarMarkAt && bytes[kTarMarkAt - 1] == 0 &&
      bytes.substr(kTarMarkAt).starts_with("ustar"))
    fail_input("{}: is a tar archive. Unpack it, and name its folder.", path.string());
  refuse_lfs_pointer(path, bytes);
}

// Null if there is no byte-order mark.
const char* marked_encoding_of(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
  if (bytes.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
  if (bytes.starts_with("\xFF\xFE")) return "UTF-16LE";
  if (bytes.starts_with("\xFE\xFF")) return "UTF-16BE";
  return nullptr;
}

// Without a mark, UTF-16 shows by the zero halves of its first characters. Null for anything else.
const char* unmarked_utf16_of(std::string_view bytes) {
  const auto narrow_at = [&](size_t at) {
    return bytes.size() >= 4 && bytes[at] != 0 && bytes[at + 2] != 0 && bytes[1 - at] == 0 &&
           bytes[3 - at] == 0;
  };
  return narrow_at(0) ? "UTF-16LE" : narrow_at(1) ? "UTF-16BE" : nullptr;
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

TextStream::TextStream(const Path& path, const std::string& encoding) : name_(path.string()), stream_(path) {
  if (!encoding.empty()) converter_.emplace(encoding);
}

std::string TextStream::read(size_t bytes) {
  std::string text = std::exchange(broken_off_, {});
  has_ended_ = !stream_.read(text, bytes);
  const bool is_start = !std::exchange(has_started_, true);
  if (is_start) examine_start(text);
  if (converter_) {
    text = to_utf8(text, *converter_);
  } else if (!has_ended_) {
    broken_off_ = text.substr(text.size() - incomplete_utf8_tail(text));
    text.resize(text.size() - broken_off_.size());
  }
  if (is_start) text.erase(0, text.size() - without_bom(text).size());
  if (std::exchange(after_return_, text.ends_with('\r')) && text.starts_with('\n')) text.erase(0, 1);
  unify_line_ends(text);
  if (const auto at = find_invalid_utf8(text)) {
    if (is_start && looks_binary(text)) {
      fail_input(
          "{}: looks like a binary file. Save the data as text, JSONL, CSV or Parquet. If it is text, name "
          "its encoding with --encoding.",
          name_);
    }
    refuse_as_utf8(name_, line_after(std::string_view(text).substr(0, *at)), text[*at]);
  }
  line_ = line_after(text);
  return text;
}

void TextStream::examine_start(std::string_view bytes) {
  refuse_binary_formats(name_, bytes);
  const char* encoding = marked_encoding_of(bytes);
  if (!encoding && !converter_) encoding = unmarked_utf16_of(bytes);
  if (encoding) converter_.emplace(encoding);
  if (without_bom(bytes).size() < bytes.size()) converter_.reset();
}

std::string TextStream::to_utf8(std::string_view bytes, Utf8Converter& converter) {
  std::string text;
  if (!converter.convert(bytes, text, has_ended_)) refuse_as(converter.encoding(), name_, line_after(text));
  broken_off_ = bytes;
  return text;
}

int64_t TextStream::line_after(std::string_view text) const {
  return line_ + std::count(text.begin(), text.end(), '\n');
}

bool looks_binary(std::string_view start) {
  constexpr size_t kExamined = 8000;  // as in Git
  return start.substr(0, kExamined).find('\0') != start.npos;
}

std::string decode_text_file(const Path& path, const std::string& encoding) {
  constexpr size_t kBlockBytes = 1 << 20;
  TextStream stream(path, encoding);
  std::string text;
  while (!stream.has_ended()) text += stream.read(kBlockBytes);
  return text;
}

}  // namespace lathe
