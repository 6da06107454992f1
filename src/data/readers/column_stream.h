#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/os/files.h"
#include "data/readers/arrow/module.h"

namespace lathe {

// By a file's first bytes. Empty for a pipe. Refuses a file that only its name makes Parquet or Arrow.
std::optional<ColumnFormat> column_format_of(const Path& path);

// A Parquet or Arrow file as JSONL with a line for each row, so that it is read exactly as its JSONL would
// be. Apache Arrow is loaded when the first one is opened.
class ColumnStream {
 public:
  ColumnStream(const Path& path, ColumnFormat format, size_t longest_row);

  // Whole lines, of about `bytes` in all.
  std::string read(size_t bytes);
  bool has_ended() const { return has_ended_; }
  int64_t bytes_read() const { return reader_->bytes_read(); }

 private:
  [[noreturn]] void refuse(const std::exception& fault) const;

  ColumnRequest request_;
  std::unique_ptr<ColumnReader> reader_;
  int64_t rows_ = 0;
  bool has_ended_ = false;
};

}  // namespace lathe
