#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// One row of CSV or TSV, through libcsv.
namespace lathe {

constexpr size_t kMaxColumns = 16384;  // as in Excel
constexpr char kNoSeparator = '\xfe';  // UTF-8 never holds it

struct TableDialect {
  char separator = ',';
  bool is_padded = false;  // spaces around a cell are not part of it
};

struct CellRow {
  enum class State : uint8_t {
    whole,
    loosely_quoted,  // one line whose quotes break the rules, and were taken as text
    unfinished,      // more text could end it
    broken
  };

  State state = State::whole;
  std::vector<std::string> cells;  // no more than one past kMaxColumns
  size_t length = 0;               // with its line end
};

// The row that `text` starts with. A blank line has no cells.
CellRow read_cells(std::string_view text, const TableDialect& dialect, bool is_last);

}  // namespace lathe
