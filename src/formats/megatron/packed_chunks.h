#pragma once

#include <memory>
#include <vector>

#include "formats/megatron/corpus_file.h"

// lit-llama's pretraining data: files named PREFIX_0000000000.bin, each a header and then bare ids.
namespace lathe {

// The chunk files that `path` names, sorted. It may be a file, a folder, or the PREFIX. Empty if it also
// names a Megatron corpus or a folder of them.
std::vector<Path> find_packed_chunks(const Path& path);

// Chunks laid end to end, mapped, without the padding that fills the last one of a run.
class PackedChunks {
 public:
  explicit PackedChunks(const std::vector<Path>& files);

  IdType type() const { return type_; }
  int64_t count() const { return std::ssize(chunks_); }
  IndexRange tokens_of(int64_t chunk) const { return {starts_[chunk], starts_[chunk + 1]}; }
  // The ids from `token` to the end of its chunk.
  std::string_view bytes_from(int64_t token) const;
  void release() const;

 private:
  std::vector<std::unique_ptr<const MappedFile>> chunks_;
  std::vector<int64_t> starts_{0};
  IdType type_ = IdType::u16;
};

}  // namespace lathe
