#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/json_fwd.h"
#include "data/examples/dataset.h"
#include "data/readers/cells.h"

namespace lathe {

// The header of a CSV or TSV file, and what it makes of the rows below.
class TableHeader {
 public:
  // The first line near the top of `start` that names a key, by any usual separator. Failing that it is the
  // widest line, so that an error can list the names.
  static TableHeader find(std::string_view start, const RowKeys& keys);

  // 1 for each column with a known name, and 2 for each that the user named.
  int evidence() const { return evidence_; }
  size_t width() const { return names_.size(); }
  const TableDialect& dialect() const { return dialect_; }
  // Its bytes in `start`.
  TextSpan span() const { return span_; }

  // Files that were joined repeat it.
  bool is_repeated_by(const CellRow& row) const;
  // The cause and remedy, or nothing if the row is sound. `text` is the row as written.
  std::string fault_of(const CellRow& row, std::string_view text) const;
  // Cells stay text, except where they stand for a list or an object.
  Json object_of(const std::vector<std::string>& cells) const;

 private:
  struct Column {
    std::string key;  // empty if it has no name
    bool is_structured = false, may_hold_messages = false;
    std::string plain = {};
    bool is_read = false;  // it has a known name, or the user named it
  };

  static TableHeader at(std::string_view start, size_t begin, char separator, const RowKeys& keys);
  bool is_replaced_by(const CellRow& row) const;
  void describe_columns(std::string_view start, const RowKeys& keys);

  TableDialect dialect_;
  TextSpan span_;
  int evidence_ = 0;
  size_t filled_ = 0;  // names that are not blank
  std::vector<std::string> names_;
  std::vector<Column> columns_;
};

// Whether a row has several cells and each is a known key, as in another file's header.
bool holds_only_keys(const CellRow& row);

}  // namespace lathe
