#include "data/readers/records.h"

#include <algorithm>
#include <utility>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/json_numbers.h"
#include "core/progress.h"
#include "data/readers/json_rows.h"
#include "data/readers/markup.h"

namespace lathe {

RecordFile::Stream RecordFile::open(const Path& path, const std::string& encoding) {
  if (const auto format = column_format_of(path))
    return Stream(std::in_place_type<ColumnStream>, path, *format, kLongestRow);
  return Stream(std::in_place_type<TextStream>, path, encoding);
}

RecordFile::RecordFile(const Path& path, bool expect_rows, const ReadOptions& options, size_t block_bytes)
    : name_(path.string()), stream_(open(path, options.encoding)), block_bytes_(block_bytes) {
  holds_rows_ = std::holds_alternative<ColumnStream>(stream_) || starts_rows(path, expect_rows, options.keys);
  if (!holds_rows_) return;
  find_rows();
  if (records_.empty()) fail_input("{}: holds no rows. Name a file that holds data.", name_);
}

// Whether a file of text holds rows. If not, warns where it does not look like prose.
bool RecordFile::starts_rows(const Path& path, bool expect_rows, const RowKeys& keys) {
  constexpr size_t kEnoughToTell = 32;
  while (trimmed(text_).size() < kEnoughToTell && text_.size() < kLongestRow && !is_last_block())
    extend_text(std::min(2 * text_.size() + 1, kLongestRow));
  if (trimmed(text_).empty()) fail_input("{}: is empty. Name a file that holds data.", name_);
  const std::optional<DataFormat> named = format_by_name(path);
  const bool looks_like_json = starts_like_rows(text_);
  if (!looks_like_json && starts_table(named, expect_rows, keys)) return true;
  if (expect_rows || (named ? named != DataFormat::text : looks_like_json)) return true;
  if (looks_like_json) warn(fmt::format("{}: read as plain text. If it holds rows, name it .jsonl.", name_));
  warn_unless_prose(path, text_);
  return false;
}

// Whether the file is a table. If so, skips its header.
bool RecordFile::starts_table(std::optional<DataFormat> named, bool expect_rows, const RowKeys& keys) {
  constexpr size_t kTopBytes = 256 << 10;
  if (named == DataFormat::json) return false;
  const bool is_named_table = named == DataFormat::table;
  extend_text(kTopBytes);
  std::string_view top = std::string_view(text_).substr(0, kTopBytes);
  // Prose has words such as "question" between commas too, so only a name or a flag makes a file a table.
  if (!is_named_table && !expect_rows) top = top.substr(0, top.find('\n'));
  TableHeader header = TableHeader::find(top, keys);
  if (!is_named_table && (header.evidence() == 0 || (header.width() < 2 && !expect_rows))) return false;
  if (!is_named_table && !expect_rows) {
    warn(fmt::format("{}: read as plain text. If it is a table, name it .csv.", name_));
    return false;
  }
  if (header.width() == 0 || header.span().end == kTopBytes)
    fail_input(
        "{}: has no header at its top. Start it with a line of column names, such as prompt,completion.",
        name_);
  const std::string_view title = trimmed(top.substr(0, header.span().begin));
  advance(header.span().begin);
  if (!title.empty() && header.evidence() > 0)
    warn(fmt::format("{}: the header is on line {}, and the lines above it are skipped.", name_, line_));
  advance(header.span().end - header.span().begin);
  header_ = std::move(header);
  return true;
}

void RecordFile::advance(size_t bytes) {
  const std::string_view passed = std::string_view(text_).substr(split_bytes_, bytes);
  line_ += std::count(passed.begin(), passed.end(), '\n');
  split_bytes_ += bytes;
}

bool RecordFile::is_last_block() const {
  return !ahead_ && std::visit([](const auto& stream) { return stream.has_ended(); }, stream_);
}

int64_t RecordFile::bytes_read() const {
  return std::visit([](const auto& stream) { return stream.bytes_read(); }, stream_);
}

void RecordFile::read_ahead() {
  if (!ahead_ && !is_last_block())
    ahead_ = std::visit([&](auto& stream) { return stream.read(block_bytes_); }, stream_);
}

void RecordFile::extend_text(size_t least) {
  while (text_.size() < least && !is_last_block()) {
    read_ahead();
    text_ += std::exchange(ahead_, std::nullopt).value_or("");
  }
}

void RecordFile::next_block() {
  records_.clear();
  text_.erase(0, holds_rows_ ? split_bytes_ : text_.size());
  split_bytes_ = 0;
  extend_text(text_.size() + 1);
  if (holds_rows_) find_rows();
}

// A row may be longer than a block. Doubling keeps the time to find its end linear.
void RecordFile::find_rows() {
  for (;;) {
    header_ ? split_table() : split_json();
    if (!records_.empty() || is_last_block()) break;
    text_.erase(0, std::exchange(split_bytes_, 0));
    if (text_.size() >= kLongestRow) {
      fail_input("{}:{}: this row is longer than {}. Split it, or close the {} that it leaves open.", name_,
                 line_, format_bytes(kLongestRow), header_ ? "quote" : "bracket");
    }
    extend_text(std::min(2 * text_.size() + 1, kLongestRow));
  }
  if (is_last_block()) report_odd_rows();
}

void RecordFile::report_odd_rows() const {
  if (empty_rows_ > 0)
    warn(fmt::format("{}: rows skipped because every cell is empty: {}", name_, format_count(empty_rows_)));
  if (repeated_headers_ > 0)
    warn(fmt::format("{}: rows skipped because they repeat the header: {}", name_,
                     format_count(repeated_headers_)));
  if (header_like_line_ > 0) {
    warn(
        fmt::format("{}:{}: this row looks like a header, and is read as data. If files were joined here, "
                    "name them one by one.",
                    name_, header_like_line_));
  }
  if (short_rows_ > 0) {
    warn(fmt::format(
        "{}:{}: this row has fewer cells than the header, and is read all the same (such rows: {}). "
        "Remove any that is a footer, and quote cells that hold a line break.",
        name_, first_short_line_, format_count(short_rows_)));
  }
}

void RecordFile::split_table() {
  const TableHeader& header = *header_;  // NOLINT(bugprone-unchecked-optional-access)
  while (split_bytes_ < text_.size()) {
    const std::string_view rest = std::string_view(text_).substr(split_bytes_);
    CellRow row = read_cells(rest, header.dialect(), is_last_block());
    if (row.state == CellRow::State::unfinished) return;
    const auto is_empty = [](const std::string& cell) { return trimmed(cell).empty(); };
    if (row.state == CellRow::State::whole && std::all_of(row.cells.begin(), row.cells.end(), is_empty)) {
      empty_rows_ += !row.cells.empty();
    } else if (header.is_repeated_by(row)) {
      ++repeated_headers_;
    } else {
      std::string fault = header.fault_of(row, rest.substr(0, row.length));
      if (fault.empty() && row.cells.size() < header.width() && ++short_rows_ == 1) first_short_line_ = line_;
      if (fault.empty() && header_like_line_ == 0 && holds_only_keys(row)) header_like_line_ = line_;
      records_.push_back({{}, line_, std::move(row.cells), std::move(fault)});
      if (!records_.back().fault.empty())
        return;  // visit() reports it, after any fault in the rows before it
    }
    advance(row.length);
  }
}

// Finds where each row starts and ends, so that rows can be parsed in parallel and keep their line numbers.
void RecordFile::split_json() {
  std::string_view rest = std::string_view(text_).substr(split_bytes_);
  while (!(rest = without_bom(rest)).empty()) {  // files joined by cat have marks in the middle
    const char c = rest.front();
    size_t length = 1;
    if (c == '[' && open_array_line_ == 0) {
      open_array_line_ = line_;
    } else if (c == ']' && open_array_line_ != 0) {
      open_array_line_ = 0;
    } else if (c != ' ' && c != '\t' && c != '\n' && c != ',') {
      length = c == '{' || c == '[' ? bracketed_length(rest) : kBrokenRow;
      if (length == kUnfinishedRow && !is_last_block()) break;
      if (length > rest.size()) {
        // visit() reports it, after any fault in the rows before it.
        records_.push_back({broken_row(rest), line_});
        return;
      }
      records_.push_back({rest.substr(0, length), line_});
    }
    line_ += std::count(rest.begin(), rest.begin() + length, '\n');
    rest.remove_prefix(length);
  }
  split_bytes_ = text_.size() - rest.size();
  if (open_array_line_ != 0 && is_last_block()) {
    fail_input(
        "{}:{}: the array that opens here never closes. The file may have been cut short; if not, add the "
        "final ].",
        name_, open_array_line_);
  }
}

Json RecordFile::parse(const Record& record) const {
  if (!record.fault.empty()) fail_input("{}:{}: {}", name_, record.line, record.fault);
  if (header_) return header_->object_of(record.cells);
  if (!record.json.starts_with('{')) {
    constexpr size_t kShown = 40;
    fail_input(
        "{}:{}: expected a JSON object, found {}. Write each row as {{\"key\": ...}}, or name a table .csv.",
        name_, record.line, to_line(record.json.substr(0, std::min(record.json.find('\n'), kShown))));
  }
  return parse_json_keeping_digits(record.json, name_, record.line);
}

void RecordFile::visit(int64_t index, const std::function<void(const Json&)>& use) const {
  const Json row = parse(records_[index]);
  try {
    use(row);
  } catch (const InputError& error) {
    fail_input("{}: {}", place_in(name_, line(index)), error.what());
  }
}

void RecordFile::visit_all(ThreadPool& threads, const std::function<void(int64_t, const Json&)>& use) const {
  constexpr int64_t kRowsPerTask = 16;
  threads.for_ranges(size(), kRowsPerTask, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t index = begin; index < end; ++index) visit(index, [&](const Json& row) { use(index, row); });
  });
}

}  // namespace lathe
