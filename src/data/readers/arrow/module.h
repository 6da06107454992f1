#pragma once

#include <cstdint>
#include <exception>
#include <set>
#include <string>
#include <string_view>

// The interface of liblathe_arrow.so, the one part of Lathe that links Apache Arrow. It links nothing else of
// ours, so it reports faults as std::exception.
namespace lathe {

enum class ColumnFormat : uint8_t { parquet, arrow_file, arrow_stream };

struct ColumnRequest {
  std::string path;
  ColumnFormat format = ColumnFormat::parquet;
  size_t longest_row = 0;  // bytes of JSON
  bool (*is_json)(std::string_view text) = nullptr;
};

struct [[gnu::visibility("default")]] RowTooLong : std::exception{};

// The rows of a file, in order.
class ColumnReader {
 public:
  virtual ~ColumnReader() = default;

  // Gives the next row as JSON with no line break. False after the last.
  virtual bool next_row(std::string& row) = 0;
  // Of the file; an estimate, for progress.
  virtual int64_t bytes_read() const = 0;
  // The dotted paths that have so far held bytes that are not UTF-8. Those values became null.
  virtual const std::set<std::string>& binary_columns() const = 0;
};

}  // namespace lathe

extern "C" [[gnu::visibility("default")]] lathe::ColumnReader* lathe_open_columns(
    const lathe::ColumnRequest& request);
