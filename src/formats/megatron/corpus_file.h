#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/os/files.h"

// Megatron's indexed dataset. PREFIX.bin holds bare ids; PREFIX.idx cuts them into sequences, and groups
// those into documents.
namespace lathe {

inline constexpr std::string_view kCorpusMagic{"MMIDIDX\0\0", 9};
inline constexpr uint64_t kCorpusVersion = 1;

// By their codes in the index.
enum class IdType : uint8_t { u8 = 1, i8 = 2, i16 = 3, i32 = 4, i64 = 5, u16 = 8 };

// Empty if the code is unknown or means a floating-point type.
std::optional<IdType> id_type_of(uint8_t code);
int64_t id_bytes(IdType type);
const char* id_type_name(IdType type);

// `path` without .bin or .idx.
std::string corpus_prefix(const Path& path);
// Whether `path` is meant as a corpus, although one of its two files may be missing.
bool names_corpus(const Path& path);

// [begin, end)
struct IndexRange {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t size() const { return end - begin; }
};

class PackedChunks;

// Both files are mapped, and never written. Whatever is read from them is checked first.
// lit-llama's packed chunks stand in for the two, with a chunk as one sequence and one document.
class CorpusFile {
 public:
  // Checks the header, the sizes and a bounded number of entries, so that any corpus opens at once.
  explicit CorpusFile(const Path& path);
  CorpusFile(std::string name, const std::vector<Path>& chunks);

  const std::string& prefix() const { return prefix_; }
  IdType type() const { return type_; }
  int64_t sequences() const { return sequences_; }
  int64_t documents() const { return documents_; }

  IndexRange sequences_of(int64_t document) const;
  // Offsets into the .bin, counted in tokens.
  IndexRange tokens_of(int64_t sequence) const;
  void read(int64_t first_token, std::span<int32_t> ids) const;
  // Appends a document's ids while `ids` has fewer than `most`. Returns its whole length.
  int64_t read_document(int64_t document, int64_t most, std::vector<int32_t>& ids) const;

  // Whether each sequence that was checked on opening starts where the one before it ends.
  bool is_gapless() const { return is_gapless_; }
  // Warns about a corpus that is readable, but perhaps not as its writer meant.
  void warn_of_oddities() const;

  struct Totals {
    int64_t tokens = 0;
    int64_t longest_sequence = 0;
  };
  // Checks every entry, in constant memory.
  Totals check_index() const;
  // Drops the pages that were read from resident memory.
  void release() const;

 private:
  void open_chunks(const std::vector<Path>& files);
  void open_indexed();
  void read_header();
  int64_t stored_tokens() const;

  std::string prefix_;
  std::unique_ptr<const MappedFile> index_, ids_;
  std::shared_ptr<const PackedChunks> chunks_;  // in place of those two
  IdType type_ = IdType::u16;
  int64_t sequences_ = 0, documents_ = 0;
  bool has_modes_ = false, is_gapless_ = true;
};

}  // namespace lathe
