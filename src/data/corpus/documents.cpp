#include "data/corpus/documents.h"

#include <utility>

#include "chat/marks.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "formats/fields.h"
#include "text/tokenizer/plain_text.h"

namespace lathe {
namespace {

// Enough tasks that threads wait little for the last one of a block.
constexpr size_t kBlockBytesPerThread = 2 << 20;
constexpr int64_t kTasksPerThread = 64;

std::string find_text_key(const Json& row) {
  // Parquet gives every row every column, so one that is null may be another row's.
  if (find_any(row, {"content"}) && !find_any(row, {"text"})) return "content";
  for (const char* key : {"text", "content"}) {
    if (find_field(row, key)) return key;
  }
  fail_input("\"text\" is missing (found {}). Name the key with --text-key.", list_keys(row));
}

void encode_text(RecordFile& file, const TextFormat& format, ThreadPool& threads, const DocumentSink& sink) {
  LongTextEncoder encoder(*format.tokenizer, threads);
  for (; !file.is_last_block(); file.next_block())
    sink(encoder.add(file.text(), false), false, file.bytes_read());
  std::vector<TokenId> ids = encoder.add(file.text(), true);
  if (format.end_of_text) ids.push_back(*format.end_of_text);
  sink(ids, true, file.bytes_read());
}

}  // namespace

DocumentEncoder::DocumentEncoder(ReadOptions options, const TextFormat& format, ThreadPool& threads,
                                 std::vector<std::string> other_text_keys)
    : options_(std::move(options)),
      format_(format),
      threads_(threads),
      other_text_keys_(std::move(other_text_keys)) {}

DocumentEncoder::Document DocumentEncoder::encode_row(const Json& row, const std::string& key) const {
  Document document;
  const Json& value = require_field(row, key);
  std::vector<const Json*> used{&value};
  for (const std::string& other : other_text_keys_) used.push_back(find_field(row, other));
  for (const auto& [name, member] : row.get_ref<const Json::object_t&>()) {
    const std::optional<bool> trains = &member == &value ? std::nullopt : trains_by_mark(name, member);
    if (trains) used.push_back(&member);
    if (trains == false) document.mark = name;
  }
  document.unused_keys = unused_keys_of(row, used);
  const std::string text = document.mark.empty() ? text_of(value, key) : "";
  if (!text.empty()) document.ids = encode_opening(*format_.tokenizer, text).ids;
  if (!document.ids.empty() && format_.end_of_text) document.ids.push_back(*format_.end_of_text);
  return document;
}

// Encodes the rows of the current block. Meanwhile, one thread reads and decompresses the next.
std::vector<DocumentEncoder::Document> DocumentEncoder::encode_rows(RecordFile& file,
                                                                    const std::string& key) const {
  std::vector<Document> documents(file.size());
  const int64_t tasks = std::min(file.size(), kTasksPerThread * threads_.size());
  threads_.for_each(tasks + 1, [&](int64_t task, int /*thread*/) {
    if (task == 0) return file.read_ahead();
    for (int64_t index = (task - 1) * file.size() / tasks; index < task * file.size() / tasks; ++index)
      file.visit(index, [&](const Json& row) { documents[index] = encode_row(row, key); });
  });
  return documents;
}

void DocumentEncoder::encode(const Path& path, const DocumentSink& sink) {
  RecordFile file(path, false, options_, kBlockBytesPerThread * threads_.size());
  if (!file.holds_rows()) return encode_text(file, format_, threads_, sink);
  std::string key = options_.keys.text;
  if (key.empty()) file.visit(0, [&](const Json& row) { key = find_text_key(row); });
  bool has_text = false, has_marked_rows = false;
  for (;; file.next_block()) {
    for (const Document& document : encode_rows(file, key)) {
      unused_keys_.add(document.unused_keys);
      if (!document.mark.empty()) {
        has_marked_rows = true;
        ++marked_rows_[document.mark];
      } else if (document.ids.empty()) {
        ++empty_rows_;
      } else {
        has_text = true;
        sink(document.ids, true, file.bytes_read());
      }
    }
    if (file.is_last_block()) break;
  }
  if (!has_text && has_marked_rows)
    fail_input("{}: every row is empty or marked as not to be trained. Name another file.", path.string());
  if (!has_text)
    fail_input("{}: \"{}\" is empty in every row. Name another key with --text-key.", path.string(), key);
  unused_keys_.warn_of(path.string(), {"text", key}, /*is_pretraining=*/true);
}

void DocumentEncoder::warn_of_left_out(const std::string& prefix) const {
  if (empty_rows_ > 0)
    warn(fmt::format("{}rows left out because they have no text: {}", prefix, format_count(empty_rows_)));
  for (const auto& [key, count] : marked_rows_)
    warn(fmt::format("{}rows left out because {} marks them as not to be trained: {}", prefix, to_line(key),
                     format_count(count)));
}

std::vector<TokenId> read_token_stream(const Path& path, const ReadOptions& options, const TextFormat& format,
                                       ThreadPool& threads, DatasetSplit split) {
  if (!format.tokenizer) fail_input("text needs a tokenizer, and the model has none. Add one, or give ids.");
  std::vector<TokenId> stream;
  const auto append = [&](std::span<const TokenId> ids, bool, int64_t) {
    stream.insert(stream.end(), ids.begin(), ids.end());
  };
  DocumentEncoder encoder(options, format, threads);
  for (const Path& file : data_files({path}, split)) encoder.encode(file, append);
  encoder.warn_of_left_out(path.string() + ": ");
  return stream;
}

}  // namespace lathe
