#include "data/examples/dataset.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "core/ascii.h"
#include "core/error.h"
#include "core/progress.h"
#include "data/examples/row_report.h"
#include "data/examples/unused_keys.h"
#include "data/preferences/preference_rows.h"
#include "data/readers/data_files.h"
#include "data/readers/records.h"
#include "formats/fields.h"
#include "text/tokenizer/plain_text.h"

namespace lathe {
namespace {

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

EncodedRow encode_row(const Json& json, const RowShape& shape, const TextFormat& format, int64_t max_length) {
  TrainingRow read = read_training_row(json, shape);
  check_same_shape(json, shape);
  EncodedRow row{.mark = std::move(read.mark), .unused_keys = std::move(read.unused_keys)};
  if (!row.mark.empty()) return row;
  const auto* pair = std::get_if<Pair>(&read.content);
  row.prompt_is_blank = pair && trimmed(pair->prompt).empty() && trimmed(pair->input).empty();
  row.answer_is_blank = pair && trimmed(pair->completion).empty();
  if (const auto* chat = std::get_if<Conversation>(&read.content)) {
    for (const size_t index : chat->trained()) {
      const Json& answer = chat->messages[index];
      row.answer_is_blank |= is_blank(answer["content"]) && !answer.contains("tool_calls");
    }
  }
  row.laid_out = lay_out_row(std::move(read.content), format, max_length);
  if (read.lost_nulls) {
    row.laid_out.losses.emplace_back(
        "null members of objects are left out, as Arrow pads with them. If they are meant, store the JSON as "
        "text.");
  }
  if (read.weight == 1) return row;
  for (Example& example : row.laid_out.examples) {
    example.weights.resize(example.ids.size(), 1);
    for (float& weight : example.weights) weight *= read.weight;
  }
  return row;
}

// These keys may be missing from some rows, but a name that no row has is a mistake.
class NamedKeys {
 public:
  explicit NamedKeys(const RowKeys& keys)
      : keys_{{{"--input-key", keys.input},
               {"--system-key", keys.system},
               {"--history-key", keys.history},
               {"--reasoning-key", keys.reasoning}}} {}

  void look_in(const Json& row) {
    for (Key& key : keys_) {
      if (!key.path.empty() && !key.is_found && find_field(row, key.path)) key.is_found = true;
    }
  }

  void require_found(const Path& file, const RowShape& shape) const {
    for (const Key& key : keys_) {
      if (key.path.empty()) continue;
      if (!key.is_found) fail_input("{}: no row has \"{}\". Check {}.", file.string(), key.path, key.flag);
      if (shape.kind == "text")
        fail_input("{}: {} does not go with rows of plain text. Pass --prompt-key {}too.", file.string(),
                   key.flag, shape.rival.empty() ? "and --completion-key " : "");
    }
  }

 private:
  struct Key {
    const char* flag;
    std::string path;
    std::atomic<bool> is_found = false;
  };

  std::array<Key, 4> keys_;
};

struct Loading {
  Dataset dataset;
  UnusedKeys unused_keys;
  int64_t rows = 0;
};

// Returns the kind of its examples.
std::string add_file(const Path& path, const ReadOptions& options, const TextFormat& format,
                     int64_t max_length, ThreadPool& threads, Loading& loading) {
  const RowKeys& keys = options.keys;
  Dataset& dataset = loading.dataset;
  // Small, because a block of short rows takes twenty times its size until they are stored.
  constexpr size_t kBlockBytesPerThread = 128 << 10;
  const bool are_preferences = options.use != RowUse::examples;
  const bool names_keys = are_preferences || !keys.prompt.empty() || !keys.completion.empty() ||
                          !keys.text.empty() || !keys.weight.empty();
  RecordFile file(path, names_keys, options, kBlockBytesPerThread * threads.size());
  const size_t earlier = dataset.examples.size();
  dataset.files[earlier] = path.string();
  if (!file.holds_rows()) {
    split_text(file, format, max_length, threads, dataset.examples);
    if (dataset.examples.size() == earlier)
      fail_input("{}: is too short to train on. Add more text.", path.string());
    return "text";
  }

  RowShape shape;
  file.visit(0, [&](const Json& row) {
    shape = are_preferences ? find_preference_shape(row, keys, options.use) : find_example_shape(row, keys);
  });
  shape.may_be_padded = format_by_name(path) == DataFormat::columns;
  RowReport report(path, max_length);
  NamedKeys named_keys(keys);
  for (;; file.next_block()) {
    std::vector<EncodedRow> rows(file.size());
    file.visit_all(threads, [&](int64_t index, const Json& json) {
      named_keys.look_in(json);
      rows[index] = (are_preferences ? encode_preference_row : encode_row)(json, shape, format, max_length);
    });
    for (int64_t index = 0; index < file.size(); ++index, ++loading.rows) {
      EncodedRow& row = rows[index];
      report.add(row, file.line(index));
      loading.unused_keys.add(row.unused_keys);
      if (row.laid_out.examples.empty()) dataset.dropped_lines.push_back(file.line(index));
      for (Example& example : row.laid_out.examples) {
        example.line = file.line(index);
        example.row = loading.rows;
        dataset.examples.add(example);
      }
    }
    if (file.is_last_block()) break;
  }
  named_keys.require_found(path, shape);
  loading.unused_keys.warn_of(path.string(), shape);
  dataset.truncated += report.truncated();
  report.finish();
  return are_preferences ? preference_kind(shape) : shape.kind;
}

}  // namespace

std::string Dataset::place_of(size_t example) const {
  return place_in(std::prev(files.upper_bound(example))->second, examples.line(example));
}

Dataset load_dataset(const std::vector<Path>& paths, const ReadOptions& options, const TextFormat& format,
                     int64_t max_length, ThreadPool& threads) {
  const RowKeys& keys = options.keys;
  if (max_length < 2) fail_input("--max-length is {}, but an example needs at least 2 tokens.", max_length);
  if ((!keys.prompt.empty() || !keys.completion.empty()) && !keys.text.empty())
    fail_input("--text-key does not go with --prompt-key or --completion-key. Use one or the other.");
  if (paths.empty()) fail_input("name a file of examples with --data.");
  if (!format.tokenizer)
    fail_input("{}: reading examples needs a tokenizer, and the model has none.", paths[0].string());
  Loading loading;
  std::string& kinds = loading.dataset.kind;
  for (const Path& path : data_files(paths)) {
    const std::string kind = add_file(path, options, format, max_length, threads, loading);
    if (kind.ends_with("text") && !format.system.empty() && kinds.find(kind) == std::string::npos)
      warn(fmt::format("{}: --system is not used for plain text, which has no prompt.", path.string()));
    if (kinds.find(kind) == std::string::npos) kinds += (kinds.empty() ? "" : " and ") + kind;
  }
  return std::move(loading.dataset);
}

}  // namespace lathe
