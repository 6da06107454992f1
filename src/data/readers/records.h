#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/json_fwd.h"
#include "core/os/files.h"
#include "core/threads.h"
#include "data/readers/column_stream.h"
#include "data/readers/data_files.h"
#include "data/readers/table.h"
#include "text/text_file.h"

namespace lathe {

constexpr size_t kLongestRow = 128 << 20;  // bytes

// A data file, as plain text or as rows. This is the one place that knows how rows are stored.
class RecordFile {
 public:
  // With `expect_rows`, the file is read as rows whatever its name. The keys help to find a table's header.
  // Only about `block_bytes` of it are held at a time, and the text and the rows below are those of the
  // current block.
  RecordFile(const Path& path, bool expect_rows, const ReadOptions& options = {},
             size_t block_bytes = 1 << 20);
  RecordFile(const RecordFile&) = delete;
  RecordFile& operator=(const RecordFile&) = delete;

  bool holds_rows() const { return holds_rows_; }
  const std::string& text() const { return text_; }

  bool is_last_block() const;
  void next_block();
  // Does the reading for next_block() early. It may run while rows are visited.
  void read_ahead();
  int64_t bytes_read() const;

  // At least 1 in the first block of a file that holds rows.
  int64_t size() const { return static_cast<int64_t>(records_.size()); }
  // Or the row's number, in Parquet and Arrow. See place_in().
  int64_t line(int64_t index) const { return records_[index].line; }

  // Parses a row, which is an object, and hands it over. Its numbers keep their digits, as in json_numbers.h.
  // Errors from `use` get the file and the line as a prefix.
  void visit(int64_t index, const std::function<void(const Json& row)>& use) const;
  // The same for every row. Of several faults, the first in the file is thrown.
  void visit_all(ThreadPool& threads, const std::function<void(int64_t index, const Json& row)>& use) const;

 private:
  struct Record {
    std::string_view json;
    int64_t line = 0;
    std::vector<std::string> cells;  // in a table
    std::string fault;               // of that row
  };

  using Stream = std::variant<TextStream, ColumnStream>;

  static Stream open(const Path& path, const std::string& encoding);
  bool starts_rows(const Path& path, bool expect_rows, const RowKeys& keys);
  bool starts_table(std::optional<DataFormat> named, bool expect_rows, const RowKeys& keys);
  void extend_text(size_t least);
  void find_rows();
  void split_json();
  void split_table();
  void advance(size_t bytes);
  void report_odd_rows() const;
  Json parse(const Record& record) const;

  std::string name_;
  Stream stream_;
  size_t block_bytes_;
  std::optional<std::string> ahead_;
  std::string text_;
  bool holds_rows_ = false;
  std::optional<TableHeader> header_;  // of a table
  std::vector<Record> records_;
  int64_t empty_rows_ = 0, repeated_headers_ = 0, short_rows_ = 0, first_short_line_ = 0,
          header_like_line_ = 0;
  // How far the text has been split into rows.
  size_t split_bytes_ = 0;
  int64_t line_ = 1, open_array_line_ = 0;
};

}  // namespace lathe
