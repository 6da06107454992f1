#include "data/readers/arrow/module.h"

#include <arrow/array.h>
#include <arrow/buffer.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>
#include <parquet/metadata.h>

#include <algorithm>
#include <stdexcept>

#include "data/readers/arrow/json_writer.h"

namespace lathe {
namespace {

using Batch = std::shared_ptr<arrow::RecordBatch>;
using InputFile = std::shared_ptr<arrow::io::ReadableFile>;

void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <class T>
T checked(arrow::Result<T> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

// Arrow's own allocator would keep what it frees from the rest of the program.
arrow::MemoryPool* pool() { return arrow::system_memory_pool(); }

arrow::ipc::IpcReadOptions ipc_options() {
  auto options = arrow::ipc::IpcReadOptions::Defaults();
  options.memory_pool = pool();
  options.use_threads = false;
  return options;
}

class BatchSource {
 public:
  virtual ~BatchSource() = default;
  // Null after the last.
  virtual Batch next() = 0;
  // From 0 to 1.
  virtual double share_read() const = 0;
};

// Holds a page of each column at a time, however large the row groups are.
class ParquetBatches : public BatchSource {
 public:
  explicit ParquetBatches(const InputFile& file) {
    constexpr int64_t kBufferBytes = 64 << 10;
    parquet::ReaderProperties pages(pool());
    pages.enable_buffered_stream();
    pages.set_buffer_size(kBufferBytes);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties columns(/*use_threads=*/false);
    columns.set_pre_buffer(false);
    columns.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(file, pages));
    reader_ = checked(builder.memory_pool(pool())->properties(columns)->Build());
    metadata_ = reader_->parquet_reader()->metadata();
  }

  Batch next() override {
    for (;;) {
      if (Batch batch = group_ ? checked(group_->Next()) : nullptr) {
        rows_ += batch->num_rows();
        return batch;
      }
      if (groups_ == metadata_->num_row_groups()) break;
      open_group(groups_++);
    }
    if (rows_ != metadata_->num_rows())
      throw std::runtime_error("its footer counts " + std::to_string(metadata_->num_rows()) + " rows");
    return nullptr;
  }

  double share_read() const override {
    return static_cast<double>(rows_) /
           static_cast<double>(std::max({rows_, metadata_->num_rows(), int64_t{1}}));
  }

 private:
  void open_group(int index) {
    // The stored size understates values that come from a dictionary, hence the cap.
    constexpr int64_t kBatchBytes = 256 << 10, kMostRows = 256;
    const auto group = metadata_->RowGroup(index);
    const int64_t row_bytes = group->total_byte_size() / std::max<int64_t>(group->num_rows(), 1);
    reader_->set_batch_size(std::clamp<int64_t>(kBatchBytes / std::max<int64_t>(row_bytes, 1), 1, kMostRows));
    group_.reset();
    group_ = checked(reader_->GetRecordBatchReader({index}));
  }

  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::unique_ptr<arrow::RecordBatchReader> group_;
  int groups_ = 0;
  int64_t rows_ = 0;
};

class FileBatches : public BatchSource {
 public:
  explicit FileBatches(const InputFile& file)
      : reader_(checked(arrow::ipc::RecordBatchFileReader::Open(file, ipc_options()))) {}

  Batch next() override {
    return read_ < reader_->num_record_batches() ? checked(reader_->ReadRecordBatch(read_++)) : nullptr;
  }
  double share_read() const override { return read_ / std::max<double>(reader_->num_record_batches(), 1); }

 private:
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> reader_;
  int read_ = 0;
};

class StreamBatches : public BatchSource {
 public:
  explicit StreamBatches(const InputFile& file)
      : file_(file),
        size_(checked(file->GetSize())),
        reader_(checked(arrow::ipc::RecordBatchStreamReader::Open(file, ipc_options()))) {}

  Batch next() override {
    const int64_t before = checked(file_->Tell());
    Batch batch = checked(reader_->Next());
    read_ = checked(file_->Tell());
    // Arrow takes either of these for a proper end, and rows would be lost in silence.
    if (!batch && read_ == before) throw std::runtime_error("it has no end marker, so it was cut short");
    if (!batch && read_ < size_) throw std::runtime_error("more bytes follow its end marker");
    return batch;
  }
  double share_read() const override { return static_cast<double>(read_) / static_cast<double>(size_); }

 private:
  InputFile file_;
  int64_t size_, read_ = 0;
  std::shared_ptr<arrow::ipc::RecordBatchStreamReader> reader_;
};

std::unique_ptr<BatchSource> open_batches(const InputFile& file, ColumnFormat format) {
  if (format == ColumnFormat::parquet) return std::make_unique<ParquetBatches>(file);
  if (format == ColumnFormat::arrow_file) return std::make_unique<FileBatches>(file);
  return std::make_unique<StreamBatches>(file);
}

class ArrowRows : public ColumnReader {
 public:
  explicit ArrowRows(const ColumnRequest& request) : request_(request) {
    const InputFile file = checked(arrow::io::ReadableFile::Open(request.path, pool()));
    size_ = checked(file->GetSize());
    batches_ = open_batches(file, request.format);
  }

  bool next_row(std::string& row) override {
    row.clear();
    while (written_ == batch_rows_) {
      const Batch batch = batches_->next();
      if (!batch) return false;
      check(batch->ValidateFull());  // Arrow's readers trust the offsets in a file
      write_ = make_json_writer(checked(batch->ToStructArray()), request_, binary_columns_);
      batch_rows_ = batch->num_rows();
      written_ = 0;
    }
    write_(written_++, row);
    if (written_ == batch_rows_) write_ = nullptr;  // frees the batch before the next is read
    return true;
  }

  int64_t bytes_read() const override {
    return static_cast<int64_t>(batches_->share_read() * static_cast<double>(size_));
  }
  const std::set<std::string>& binary_columns() const override { return binary_columns_; }

 private:
  ColumnRequest request_;
  std::set<std::string> binary_columns_;
  std::unique_ptr<BatchSource> batches_;
  ItemWriter write_;
  int64_t size_ = 0, batch_rows_ = 0, written_ = 0;
};

}  // namespace
}  // namespace lathe

lathe::ColumnReader* lathe_open_columns(const lathe::ColumnRequest& request) {
  return new lathe::ArrowRows(request);
}
