#include "data/corpus/documents.h"

#include "core/error.h"
#include "core/progress.h"
#include "data/readers/records.h"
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

// Encodes the rows of the current block. Meanwhile, one thread reads and decompresses the next.
std::vector<std::vector<TokenId>> encode_rows(RecordFile& file, const std::string& key,
                                              const TextFormat& format, ThreadPool& threads) {
  std::vector<std::vector<TokenId>> documents(file.size());
  const int64_t tasks = std::min(file.size(), kTasksPerThread * threads.size());
  threads.for_each(tasks + 1, [&](int64_t task, int /*thread*/) {
    if (task == 0) return file.read_ahead();
    for (int64_t index = (task - 1) * file.size() / tasks; index < task * file.size() / tasks; ++index) {
      file.visit(index, [&](const Json& row) {
        const std::string text = text_of(require_field(row, key), key);
        std::vector<TokenId>& ids = documents[index];
        if (!text.empty()) ids = encode_opening(*format.tokenizer, text).ids;
        if (!ids.empty() && format.end_of_text) ids.push_back(*format.end_of_text);
      });
    }
  });
  return documents;
}

}  // namespace

int64_t encode_documents(const Path& path, const ReadOptions& options, const TextFormat& format,
                         ThreadPool& threads, const DocumentSink& sink) {
  RecordFile file(path, false, options, kBlockBytesPerThread * threads.size());
  if (!file.holds_rows()) {
    encode_text(file, format, threads, sink);
    return 0;
  }
  std::string key = options.keys.text;
  if (key.empty()) file.visit(0, [&](const Json& row) { key = find_text_key(row); });
  int64_t rows = 0, empty_rows = 0;
  for (;; file.next_block()) {
    for (const std::vector<TokenId>& ids : encode_rows(file, key, format, threads)) {
      ++rows;
      empty_rows += ids.empty();
      if (!ids.empty()) sink(ids, true, file.bytes_read());
    }
    if (file.is_last_block()) break;
  }
  if (empty_rows == rows)
    fail_input("{}: \"{}\" is empty in every row. Name another key with --text-key.", path.string(), key);
  return empty_rows;
}

std::vector<TokenId> read_token_stream(const Path& path, const ReadOptions& options, const TextFormat& format,
                                       ThreadPool& threads, DatasetSplit split) {
  if (!format.tokenizer) fail_input("text needs a tokenizer, and the model has none. Add one, or give ids.");
  std::vector<TokenId> stream;
  const auto append = [&](std::span<const TokenId> ids, bool, int64_t) {
    stream.insert(stream.end(), ids.begin(), ids.end());
  };
  for (const Path& file : data_files({path}, split)) {
    if (const int64_t empty = encode_documents(file, options, format, threads, append))
      warn(
          fmt::format("{}: rows left out because they have no text: {}", file.string(), format_count(empty)));
  }
  return stream;
}

}  // namespace lathe
