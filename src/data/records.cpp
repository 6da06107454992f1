#include "data/records.h"

#include <algorithm>

#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "formats/ascii.h"

namespace lathe {
namespace {

constexpr size_t kDefaultBlockBytes = 1 << 20;
constexpr size_t kBroken = std::string_view::npos, kUnfinished = kBroken - 1;

// The one before that of any compression.
std::string extension_of(const Path& path) {
  std::string extension = lower_case(path.extension().string());
  return is_one_of(extension, {".gz", ".gzip", ".zst", ".zstd"}) ? extension_of(path.stem()) : extension;
}

// Whether the text opens an object with a key, perhaps inside an array.
bool starts_like_rows(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('[')) text = trimmed(text.substr(1));
  return text.starts_with('{') && trimmed(text.substr(1)).starts_with('"');
}

// The length of the object or array that `text` starts with. Without that, whether more text could close it.
size_t bracketed_length(std::string_view text) {
  std::string open;  // the brackets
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

std::optional<bool> name_means_rows(const Path& path) {
  if (is_one_of(extension_of(path), {".json", ".jsonl", ".ndjson", ".csv", ".tsv"})) return true;
  if (is_one_of(extension_of(path), {".txt", ".text", ".md"})) return false;
  return {};
}

RecordFile::RecordFile(const Path& path, bool expect_rows, std::optional<size_t> block_bytes)
    : name_(path.string()), stream_(path), block_bytes_(block_bytes.value_or(kDefaultBlockBytes)) {
  constexpr size_t kEnoughToTell = 32;
  extend_text(block_bytes ? 1 : SIZE_MAX);
  while (trimmed(text_).size() < kEnoughToTell && !is_last_block()) extend_text(2 * text_.size() + 1);
  if (trimmed(text_).empty()) fail_input("{}: is empty. Name a file that holds data.", name_);
  const bool looks_like_rows = starts_like_rows(text_);
  holds_rows_ = expect_rows || name_means_rows(path).value_or(looks_like_rows);
  if (!holds_rows_) {
    if (looks_like_rows)
      warn(fmt::format("{}: read as plain text. If it holds rows, name it .jsonl.", name_));
    return;
  }
  if (!looks_like_rows && is_one_of(extension_of(path), {".csv", ".tsv"}))
    fail_input("{}: CSV and TSV files are not read. Save the rows as JSONL, one object on each line.", name_);
  find_rows();
  if (records_.empty()) fail_input("{}: holds no rows. Name a file that holds data.", name_);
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
  for (split_json(); records_.empty() && !is_last_block(); split_json()) extend_text(2 * text_.size() + 1);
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

void RecordFile::visit(int64_t index, const std::function<void(const Json&)>& use) const {
  const auto [json, line] = records_[index];
  if (!json.starts_with('{')) {
    constexpr size_t kShown = 40;
    fail_input("{}:{}: expected a JSON object, found {}. Write each row as {{\"key\": ...}}.", name_, line,
               to_line(json.substr(0, std::min(json.find('\n'), kShown))));
  }
  const Json row = parse_json(json, name_, line);
  try {
    use(row);
  } catch (const InputError& error) {
    fail_input("{}:{}: {}", name_, line, error.what());
  }
}

void RecordFile::visit_all(ThreadPool& threads, const std::function<void(int64_t, const Json&)>& use) const {
  constexpr int64_t kRowsPerTask = 16;
  threads.for_ranges(size(), kRowsPerTask, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t index = begin; index < end; ++index) visit(index, [&](const Json& row) { use(index, row); });
  });
}

}  // namespace lathe
