#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "data/examples/dataset.h"
#include "data/examples/unused_keys.h"
#include "data/readers/records.h"

namespace lathe {

// Takes the next ids of a document, and how many of the file's stored bytes have been read.
using DocumentSink =
    std::function<void(std::span<const TokenId> ids, bool ends_document, int64_t bytes_read)>;

// Tokenises files of any size in constant memory, on several threads. A text file is one document, and so is
// each row of any other. Each is followed by `format.end_of_text`.
class DocumentEncoder {
 public:
  // No warning calls `other_text_keys` unused.
  DocumentEncoder(ReadOptions options, const TextFormat& format, ThreadPool& threads,
                  std::vector<std::string> other_text_keys = {});

  void encode(const Path& path, const DocumentSink& sink);
  // Counts the rows that were left out, over all files. `prefix` starts each warning.
  void warn_of_left_out(const std::string& prefix) const;

 private:
  struct Document {
    std::vector<TokenId> ids;
    std::string mark;  // the key that says not to train on it
    std::vector<std::string> unused_keys;
  };

  Document encode_row(const Json& row, const std::string& key) const;
  std::vector<Document> encode_rows(RecordFile& file, const std::string& key) const;

  ReadOptions options_;
  const TextFormat& format_;
  ThreadPool& threads_;
  std::vector<std::string> other_text_keys_;
  UnusedKeys unused_keys_;
  int64_t empty_rows_ = 0;
  std::map<std::string, int64_t> marked_rows_;
};

// The documents of a file, folder or hub dataset as one stream.
std::vector<TokenId> read_token_stream(const Path& path, const ReadOptions& options, const TextFormat& format,
                                       ThreadPool& threads, DatasetSplit split = DatasetSplit::train);

}  // namespace lathe
