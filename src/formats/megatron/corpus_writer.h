#pragma once

#include <memory>
#include <span>
#include <string>

#include "formats/megatron/corpus_file.h"

namespace lathe {

// The type that Megatron stores a vocabulary's ids in.
IdType id_type_for(int64_t vocabulary);

// Writes PREFIX.bin and PREFIX.idx in constant memory. Readers find the old pair, no index, or the new pair.
// Without commit() nothing is left behind.
class CorpusWriter {
 public:
  // `type` is u16 or i32, and holds every id.
  CorpusWriter(const Path& path, IdType type, bool overwrite);
  ~CorpusWriter();

  // Both extend the open sequence. A sequence that outgrows a 32-bit length is split.
  void append(std::span<const int32_t> ids);
  // Writes a sparse hole, which takes no room on the disk.
  void append_zeros(int64_t count);
  void end_sequence();
  // The document holds the sequences that ended since the previous document.
  void end_document();
  void commit();

  const std::string& prefix() const { return prefix_; }
  int64_t tokens() const { return tokens_; }
  int64_t documents() const { return documents_; }

 private:
  class ScratchFile;

  void check_vacant() const;
  void extend_sequence(int64_t count);
  void write_index(AtomicFile& index);

  std::string prefix_;
  IdType type_;
  bool overwrite_;
  // The index's arrays go to scratch files first, because each one's offset depends on the sizes of those
  // before it.
  std::unique_ptr<ScratchFile> ids_, lengths_, bounds_;
  int64_t tokens_ = 0, sequences_ = 0, documents_ = 0, open_length_ = 0;
};

}  // namespace lathe
