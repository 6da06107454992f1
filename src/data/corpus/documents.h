#pragma once

#include <functional>
#include <span>
#include <string>

#include "data/examples/dataset.h"
#include "hub/datasets.h"

namespace lathe {

// Takes the next ids of a document, and how many of the file's stored bytes have been read.
using DocumentSink =
    std::function<void(std::span<const TokenId> ids, bool ends_document, int64_t bytes_read)>;

// Tokenises a file of any size in constant memory, on several threads. A text file is one document, and so is
// each row of any other. Each is followed by `format.end_of_text`. Returns how many rows were left out
// because they have no text.
int64_t encode_documents(const Path& path, const ReadOptions& options, const TextFormat& format,
                         ThreadPool& threads, const DocumentSink& sink);
inline int64_t encode_documents(const Path& path, const std::string& text_key, const TextFormat& format,
                                ThreadPool& threads, const DocumentSink& sink) {
  return encode_documents(path, ReadOptions{{.text = text_key}}, format, threads, sink);
}

// The documents of a file, folder or hub dataset as one stream.
std::vector<TokenId> read_token_stream(const Path& path, const ReadOptions& options, const TextFormat& format,
                                       ThreadPool& threads, DatasetSplit split = DatasetSplit::train);

}  // namespace lathe
