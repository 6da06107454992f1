#include "data/readers/column_stream.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/json_numbers.h"
#include "core/os/shared_library.h"
#include "core/progress.h"
#include "data/readers/data_files.h"
#include "formats/repository_files.h"
#include "text/utf8.h"

namespace lathe {
namespace {

// A system's Arrow links Protobuf, and aborts if it meets the older copy that SentencePiece exports.
#ifdef LATHE_SYSTEM_ARROW
constexpr auto kArrowBinding = SharedLibrary::Binding::deep;
#else
constexpr auto kArrowBinding = SharedLibrary::Binding::lazy;
#endif

const char* format_name(ColumnFormat format) { return format == ColumnFormat::parquet ? "Parquet" : "Arrow"; }

bool is_json_value(std::string_view text) {
  try {
    parse_json_keeping_digits(text, "");
    return text.find('\0') == text.npos;  // which the parser takes for the end
  } catch (const InputError&) {
    return false;
  }
}

// Arrow's messages may run over several lines, and quote the file's bytes.
std::string as_one_line(std::string_view message) {
  constexpr size_t kLongest = 300;
  std::string line = repair_utf8(trimmed(message).substr(0, kLongest));
  std::replace_if(
      line.begin(), line.end(), [](uint8_t c) { return c < ' '; }, ' ');
  if (line.ends_with('.')) line.pop_back();
  return line;
}

}  // namespace

std::optional<ColumnFormat> column_format_of(const Path& path) {
  using namespace std::string_view_literals;
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return {};
  std::string start(256, '\0');
  start.resize(std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start)).gcount());
  const bool is_named = format_by_name(path) == DataFormat::columns;
  // Text may start with these four letters too.
  if (start.starts_with(is_named ? "PAR1" : "PAR1\x15")) return ColumnFormat::parquet;
  if (start.starts_with("ARROW1\0\0"sv)) return ColumnFormat::arrow_file;
  if (start.starts_with("\xff\xff\xff\xff")) return ColumnFormat::arrow_stream;
  if (!is_named || start.empty()) return {};
  refuse_lfs_pointer(path, start);
  fail_input(
      "{}: does not start as a Parquet or Arrow file does. Unpack it if it is compressed, rename it if it "
      "has "
      "another format, or else fetch it again.",
      path.string());
}

ColumnStream::ColumnStream(const Path& path, ColumnFormat format, size_t longest_row)
    : request_{path.string(), format, longest_row, is_json_value} {
  static const SharedLibrary module({"liblathe_arrow.so"}, kArrowBinding);
  if (!module.is_loaded()) {
    fail_input(
        "{}: reading {} needs Apache Arrow, which this build of Lathe lacks ({}). To get it, install pip or "
        "Arrow's libparquet-dev, and run 'make CMAKE_FLAGS=-DLATHE_ARROW=ON' while online. Or save the rows "
        "as "
        "JSONL.",
        request_.path, format_name(format), module.failure());
  }
  const auto open = LATHE_IMPORT(module, lathe_open_columns);
  try {
    reader_.reset(open(request_));
  } catch (const std::exception& fault) {
    refuse(fault);
  }
}

std::string ColumnStream::read(size_t bytes) {
  std::string lines, row;
  try {
    while (lines.size() < bytes) {
      has_ended_ = !reader_->next_row(row);
      if (has_ended_) break;
      lines += row += '\n';
      ++rows_;
    }
  } catch (const RowTooLong&) {
    fail_input("{}: row {}: this row is longer than {}. Split it.", request_.path, rows_ + 1,
               format_bytes(static_cast<int64_t>(request_.longest_row)));
  } catch (const std::exception& fault) {
    refuse(fault);
  }
  if (has_ended_ && !reader_->binary_columns().empty()) {
    warn(fmt::format("{}: bytes that are not UTF-8 text are read as null, in \"{}\".", request_.path,
                     fmt::join(reader_->binary_columns(), "\", \"")));
  }
  return lines;
}

void ColumnStream::refuse(const std::exception& fault) const {
  fail_input("{}: cannot be read as {}{}: {}. Fetch it or write it again.", request_.path,
             format_name(request_.format), rows_ > 0 ? fmt::format(" past row {}", rows_) : "",
             as_one_line(fault.what()));
}

}  // namespace lathe
