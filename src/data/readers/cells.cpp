#include "data/readers/cells.h"

#include <csv.h>

#include <algorithm>
#include <new>

namespace lathe {
namespace {

using State = CellRow::State;

constexpr unsigned char kNoQuote = 0xff;

std::string_view first_line(std::string_view text) {
  return text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
}

class CellParser {
 public:
  CellParser(const TableDialect& dialect, unsigned char options, unsigned char quote) {
    constexpr size_t kGrowth = 64 << 10;  // of a cell's buffer; the default would be quadratic
    csv_init(&parser_, options);
    csv_set_delim(&parser_, dialect.separator);
    csv_set_quote(&parser_, quote);
    csv_set_blk_size(&parser_, kGrowth);
    if (!dialect.is_padded) csv_set_space_func(&parser_, [](unsigned char) { return 0; });
  }
  CellParser(const CellParser&) = delete;
  CellParser& operator=(const CellParser&) = delete;
  ~CellParser() { csv_free(&parser_); }

  // Goes a line at a time, so that it stops where the row does.
  CellRow read(std::string_view text, bool is_last) {
    row_.state = State::unfinished;
    while (row_.state == State::unfinished && row_.length < text.size()) {
      const std::string_view line = first_line(text.substr(row_.length));
      row_.length += line.size();
      feed(line);
    }
    if (row_.state == State::unfinished && is_last) feed("\n");
    if (row_.state == State::unfinished && is_last) row_.state = State::broken;
    return std::move(row_);
  }

 private:
  void feed(std::string_view bytes) {
    const auto add_cell = [](void* cell, size_t size, void* row) {
      std::vector<std::string>& cells = static_cast<CellRow*>(row)->cells;
      if (cells.size() <= kMaxColumns) cells.emplace_back(static_cast<const char*>(cell), size);
    };
    const auto end_row = [](int, void* row) { static_cast<CellRow*>(row)->state = State::whole; };
    if (csv_parse(&parser_, bytes.data(), bytes.size(), add_cell, end_row, &row_) == bytes.size()) return;
    if (csv_error(&parser_) != CSV_EPARSE) throw std::bad_alloc();
    row_.state = State::broken;
  }

  csv_parser parser_{};
  CellRow row_;
};

}  // namespace

CellRow read_cells(std::string_view text, const TableDialect& dialect, bool is_last) {
  const std::string_view line = first_line(text);
  if (!line.ends_with('\n') && !is_last) return {State::unfinished};
  if (line.find_first_not_of(dialect.separator == '\t' ? " \n" : " \t\n") == line.npos)
    return {.length = line.size()};
  CellRow row = CellParser(dialect, CSV_STRICT, CSV_QUOTE).read(text, is_last);
  if (row.state != State::broken) return row;

  // Hand-made files have cells such as 5" disk, and many TSV files quote nothing. But a backslash before a
  // quote in CSV may be an escape or text.
  const bool never_quotes = dialect.separator == '\t' || dialect.separator == kNoSeparator;
  if (!never_quotes && line.find("\\\"") != line.npos) return {State::broken, {}, line.size()};
  row = CellParser(dialect, 0, never_quotes ? kNoQuote : CSV_QUOTE).read(line, true);
  if (row.state == State::whole) row.state = State::loosely_quoted;
  return row;
}

}  // namespace lathe
