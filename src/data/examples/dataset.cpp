#include "data/examples/dataset.h"

#include <algorithm>
#include <utility>

#include "core/ascii.h"
#include "core/error.h"
#include "core/progress.h"
#include "data/examples/layout.h"
#include "data/readers/data_files.h"
#include "data/readers/records.h"
#include "text/tokenizer/plain_text.h"

namespace lathe {
namespace {

bool trains_anything(const Example& example) {
  return std::find(example.trained.begin(), example.trained.end(), true) != example.trained.end();
}

std::string list_lines(const std::vector<int64_t>& lines) {
  constexpr size_t kShown = 10;
  std::string list = lines.size() == 1 ? "line " : "lines ";
  for (size_t i = 0; i < std::min(lines.size(), kShown); ++i)
    list += fmt::format("{}{}", i ? ", " : "", lines[i]);
  return lines.size() > kShown ? list + "..." : list;
}

// Each piece starts with an untrained token: the BOS, or else the last token of the previous piece. Every
// other token is trained exactly once.
void split_text(RecordFile& file, const TextFormat& format, int64_t max_length, ThreadPool& threads,
                ExampleStore& examples) {
  const Tokenizer& tokenizer = *format.tokenizer;
  const std::vector<TokenId> bos = encode_opening(tokenizer, "").ids;
  Example piece;
  std::optional<TokenId> last;
  int64_t line = 1;
  const auto take = [&](TokenId id) {
    const std::optional<TokenId> before = std::exchange(last, id);
    if (!before) return;
    const std::string bytes = tokenizer.token_bytes(*before, false);
    line += std::count(bytes.begin(), bytes.end(), '\n');
    if (piece.ids.empty()) piece = {{bos.empty() ? *before : bos[0]}, {false}, line};
    piece.ids.push_back(id);
    piece.trained.push_back(true);
    if (std::ssize(piece.ids) == max_length) examples.add(std::exchange(piece, {}));
  };
  LongTextEncoder encoder(tokenizer, threads);
  for (;; file.next_block()) {
    for (const TokenId id : encoder.add(file.text(), file.is_last_block())) take(id);
    if (file.is_last_block()) break;
  }
  if (format.end_of_text && last != format.end_of_text) take(*format.end_of_text);
  if (!piece.ids.empty()) examples.add(piece);
}

struct EncodedRow {
  Example example;
  int64_t full_length = 0;
  bool has_answer = false;  // before it was cut
  bool prompt_is_blank = false, answer_is_blank = false;
  bool is_marked_bad = false;
  TemplateGaps gaps;
};

EncodedRow encode_row(const Json& json, const RowShape& shape, const TextFormat& format, int64_t max_length) {
  EncodedRow row;
  const RowContent content = read_row(json, shape);
  check_same_shape(json, shape);
  Example& example = row.example = lay_out_example(content, format, row.gaps);
  const auto* pair = std::get_if<Pair>(&content);
  row.prompt_is_blank = pair && trimmed(pair->request()).empty();
  row.answer_is_blank = pair && trimmed(pair->completion).empty();
  row.is_marked_bad = is_marked_bad(json, shape);
  row.full_length = std::ssize(example.ids);
  row.has_answer = trains_anything(example);
  example.ids.resize(std::min(row.full_length, max_length));
  example.trained.resize(example.ids.size());
  return row;
}

// Keeps a file's rows that train something, and says what happened to the others.
class RowSorter {
 public:
  RowSorter(Dataset& dataset, int64_t max_length) : dataset_(dataset), max_length_(max_length) {}

  void add(const EncodedRow& row) {
    const int64_t line = row.example.line;
    ++rows_;
    gaps_ = {gaps_.tools || row.gaps.tools, gaps_.tool_calls || row.gaps.tool_calls};
    if (row.has_answer) longest_ = std::max(longest_, row.full_length);
    if (trains_anything(row.example)) {
      if (row.full_length > max_length_) cut_short_.push_back(line);
      if (row.prompt_is_blank) unprompted_.push_back(line);
      if (row.answer_is_blank) blank_.push_back(line);
      if (row.is_marked_bad) marked_bad_.push_back(line);
      dataset_.examples.add(row.example);
    } else {
      (row.has_answer ? cut_away_ : unanswered_).push_back(line);
      dataset_.dropped_lines.push_back(line);
    }
  }

  void finish(const std::string& name) {
    dataset_.truncated += std::ssize(cut_short_);
    warn_of_gaps(name);
    const std::string raise = fmt::format("Raise --max-length: the longest row has {} tokens.", longest_);
    const bool kept_none = std::ssize(cut_away_) + std::ssize(unanswered_) == rows_;
    if (kept_none && !cut_away_.empty()) {
      fail_input("{}: nothing is left to train on: no answer starts within {} tokens ({}). {}", name,
                 max_length_, list_lines(cut_away_), raise);
    }
    if (kept_none) {
      fail_input(
          "{}: nothing to train on: no row has text or an assistant turn of weight 1 ({}). Add answers.",
          name, list_lines(unanswered_));
    }
    const auto report = [&](const std::vector<int64_t>& lines, const char* verb, const std::string& reason,
                            const std::string& remedy) {
      if (lines.empty()) return;
      warn(fmt::format("{}: {} {} of {} rows {} ({}).{}", name, verb, format_count(std::ssize(lines)),
                       format_count(rows_), reason, list_lines(lines), remedy));
    };
    report(cut_short_, "truncated", fmt::format("to {} tokens", max_length_), " " + raise);
    report(cut_away_, "dropped", fmt::format("whose answer starts after {} tokens", max_length_),
           " " + raise);
    report(unanswered_, "dropped", "with nothing to train on", "");
    report(unprompted_, "kept", "whose prompt is blank", "");
    report(blank_, "kept", "whose answer is blank", " They teach the model to stop at once.");
    report(marked_bad_, "kept", "whose label is false", " If that marks a bad answer, remove them.");
  }

 private:
  void warn_of_gaps(const std::string& name) const {
    if (gaps_.tool_calls)
      warn(fmt::format("{}: the chat template ignores tool calls, so they are trained as lines of JSON.",
                       name));
    if (gaps_.tools) {
      warn(fmt::format(
          "{}: the chat template ignores \"tools\". Describe them in a system message if the model "
          "should see them.",
          name));
    }
  }

  Dataset& dataset_;
  int64_t max_length_, rows_ = 0, longest_ = 0;
  TemplateGaps gaps_;
  std::vector<int64_t> cut_short_, cut_away_, unanswered_, unprompted_, blank_, marked_bad_;  // lines
};

// Returns the kind of its examples.
std::string add_file(const Path& path, const RowKeys& keys, const TextFormat& format, int64_t max_length,
                     ThreadPool& threads, Dataset& dataset) {
  // Small, because a block of short rows takes twenty times its size until they are stored.
  constexpr size_t kBlockBytesPerThread = 128 << 10;
  const bool names_keys = !keys.prompt.empty() || !keys.completion.empty() || !keys.text.empty();
  RecordFile file(path, names_keys, keys, kBlockBytesPerThread * threads.size());
  const size_t earlier = dataset.examples.size();
  dataset.files[earlier] = path.string();
  if (!file.holds_rows()) {
    split_text(file, format, max_length, threads, dataset.examples);
    if (dataset.examples.size() == earlier)
      fail_input("{}: is too short to train on. Add more text.", path.string());
    return "text";
  }

  RowShape shape;
  file.visit(0, [&](const Json& row) { shape = find_example_shape(row, keys); });
  RowSorter sorter(dataset, max_length);
  for (;; file.next_block()) {
    std::vector<EncodedRow> rows(file.size());
    file.visit_all(threads, [&](int64_t index, const Json& json) {
      rows[index] = encode_row(json, shape, format, max_length);
      rows[index].example.line = file.line(index);
    });
    for (const EncodedRow& row : rows) sorter.add(row);
    if (file.is_last_block()) break;
  }
  sorter.finish(path.string());
  return shape.kind;
}

}  // namespace

std::string Dataset::place_of(size_t example) const {
  return fmt::format("{}:{}", std::prev(files.upper_bound(example))->second, examples.line(example));
}

Dataset load_dataset(const std::vector<Path>& paths, const RowKeys& keys, const TextFormat& format,
                     int64_t max_length, ThreadPool& threads) {
  if (max_length < 2) fail_input("--max-length is {}, but an example needs at least 2 tokens.", max_length);
  if ((!keys.prompt.empty() || !keys.completion.empty()) && !keys.text.empty())
    fail_input("--text-key does not go with --prompt-key or --completion-key. Use one or the other.");
  if (paths.empty()) fail_input("name a file of examples with --data.");
  if (!format.tokenizer)
    fail_input("{}: reading examples needs a tokenizer, and the model has none.", paths[0].string());
  Dataset dataset;
  for (const Path& path : data_files(paths)) {
    const std::string kind = add_file(path, keys, format, max_length, threads, dataset);
    if (dataset.kind.find(kind) == std::string::npos)
      dataset.kind += (dataset.kind.empty() ? "" : " and ") + kind;
  }
  return dataset;
}

}  // namespace lathe
