#include "data/readers/records.h"

#include <algorithm>
#include <utility>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"

namespace lathe {
namespace {

constexpr size_t kBroken = std::string_view::npos, kUnfinished = kBroken - 1;

// Whether the text opens an object with a key, perhaps inside an array.
bool starts_like_rows(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('[')) text = trimmed(text.substr(1));
  return text.starts_with('{') && trimmed(text.substr(1)).starts_with('"');
}

// The length of the object or array that `text` starts with. If it is not closed, tells whether more text
// could close it.
size_t bracketed_length(std::string_view text) {
  constexpr size_t kPastAnyLimit = 1 << 16;  // parse_json() then refuses the nesting
  std::string open;                          // the brackets
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\n') return kBroken;
      i += c == '\\';
    } else if (c == '{' || c == '[') {
      // A row that lacks its closing brace would swallow the rest of the file.
      if (open.ends_with('{') && !trimmed(text.substr(0, i)).ends_with(':')) return kBroken;
      open += c;
      if (open.size() == kPastAnyLimit) return kBroken;
    } else if (c == '}' || c == ']') {
      open.pop_back();
      if (open.empty()) return i + 1;
    }
  }
  return kUnfinished;
}

// The part of a broken row that lets the parser put the fault on the right line. A row that has a line to
// itself must not run on into the next.
std::string_view broken_row(std::string_view rest) {
  const std::string_view first_line = rest.substr(0, rest.find('\n'));
  const bool is_bracketed = rest.starts_with('{') || rest.starts_with('[');
  const bool row_follows = trimmed(rest.substr(first_line.size())).starts_with('{');
  return !is_bracketed || row_follows ? first_line : trimmed(rest);
}

}  // namespace

RecordFile::RecordFile(const Path& path, bool expect_rows, const ReadOptions& options, size_t block_bytes)
    : name_(path.string()), stream_(path, options.encoding), block_bytes_(block_bytes) {
  constexpr size_t kEnoughToTell = 32;
  while (trimmed(text_).size() < kEnoughToTell && text_.size() < kLongestRow && !is_last_block())
    extend_text(std::min(2 * text_.size() + 1, kLongestRow));
  if (trimmed(text_).empty()) fail_input("{}: is empty. Name a file that holds data.", name_);
  const std::optional<DataFormat> named = format_by_name(path);
  const bool looks_like_json = starts_like_rows(text_);
  holds_rows_ = (!looks_like_json && starts_table(named, expect_rows, options.keys)) || expect_rows ||
                (named ? named != DataFormat::text : looks_like_json);
  if (!holds_rows_) {
    if (looks_like_json)
      warn(fmt::format("{}: read as plain text. If it holds rows, name it .jsonl.", name_));
    return;
  }
  find_rows();
  if (records_.empty()) fail_input("{}: holds no rows. Name a file that holds data.", name_);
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

void RecordFile::read_ahead() {
  if (!ahead_ && !stream_.has_ended()) ahead_ = stream_.read(block_bytes_);
}

void RecordFile::extend_text(size_t least) {
  while (text_.size() < least && !is_last_block()) {
    text_ += ahead_ ? *ahead_ : stream_.read(block_bytes_);
    ahead_.reset();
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
      length = c == '{' || c == '[' ? bracketed_length(rest) : kBroken;
      if (length == kUnfinished && !is_last_block()) break;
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
  return parse_json(record.json, name_, record.line);
}

void RecordFile::visit(int64_t index, const std::function<void(const Json&)>& use) const {
  const Json row = parse(records_[index]);
  try {
    use(row);
  } catch (const InputError& error) {
    fail_input("{}:{}: {}", name_, line(index), error.what());
  }
}

void RecordFile::visit_all(ThreadPool& threads, const std::function<void(int64_t, const Json&)>& use) const {
  constexpr int64_t kRowsPerTask = 16;
  threads.for_ranges(size(), kRowsPerTask, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t index = begin; index < end; ++index) visit(index, [&](const Json& row) { use(index, row); });
  });
}

}  // namespace lathe
