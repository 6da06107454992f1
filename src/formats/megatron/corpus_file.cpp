#include "formats/megatron/corpus_file.h"

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "core/little_endian.h"
#include "core/progress.h"
#include "formats/megatron/packed_chunks.h"
#include "formats/repository_files.h"

namespace lathe {
namespace {

// After the header come i32 lengths and i64 byte offsets by sequence, then i64 first sequences by document.
constexpr int64_t kVersionAt = 9, kTypeAt = 17, kSequencesAt = 18, kBoundsAt = 26, kHeaderBytes = 34;
constexpr int64_t kBytesPerSequence = 12, kBytesPerBound = 8;

// Opening a corpus checks at most this many entries of its index.
constexpr int64_t kSmallIndex = 1 << 16, kPlacesChecked = 64;

constexpr const char* kRemedy = "Copy or build the corpus again.";

template <class Use>
auto with_id_type(IdType type, const Use& use) {
  switch (type) {
    case IdType::u8: return use(uint8_t{}, "uint8");
    case IdType::i8: return use(int8_t{}, "int8");
    case IdType::i16: return use(int16_t{}, "int16");
    case IdType::i32: return use(int32_t{}, "int32");
    case IdType::i64: return use(int64_t{}, "int64");
    case IdType::u16: break;
  }
  return use(uint16_t{}, "uint16");
}

bool has_corpus_extension(const Path& path) {
  return path.extension() == ".bin" || path.extension() == ".idx";
}

Path part_of(const std::string& prefix, const char* extension) {
  if (!is_present(prefix + extension)) {
    fail_input("{0}{1}: not found. A corpus is the pair {0}.bin and {0}.idx; 'lathe corpus build' makes one.",
               prefix, extension);
  }
  return prefix + extension;
}

}  // namespace

std::optional<IdType> id_type_of(uint8_t code) {
  const auto type = static_cast<IdType>(code);
  if (type == IdType::u16 || (type >= IdType::u8 && type <= IdType::i64)) return type;
  return {};
}

int64_t id_bytes(IdType type) {
  return with_id_type(type, [](auto id, const char*) { return int64_t{sizeof id}; });
}

const char* id_type_name(IdType type) {
  return with_id_type(type, [](auto, const char* name) { return name; });
}

std::string corpus_prefix(const Path& path) {
  const bool is_prefix = !has_corpus_extension(path) || is_present(path.string() + ".idx");
  return is_prefix ? path.string() : Path(path).replace_extension().string();
}

bool names_corpus(const Path& path) {
  if (has_corpus_extension(path)) return true;
  std::error_code ignored;
  if (is_present(path) && !std::filesystem::is_directory(path, ignored)) return false;
  return is_present(path.string() + ".idx") || is_present(path.string() + ".bin") ||
         !find_packed_chunks(path).empty();
}

CorpusFile::CorpusFile(const Path& path) {
  const std::vector<Path> chunks = find_packed_chunks(path);
  prefix_ = chunks.empty() ? corpus_prefix(path) : path.string();
  chunks.empty() ? open_indexed() : open_chunks(chunks);
}

CorpusFile::CorpusFile(std::string name, const std::vector<Path>& chunks) : prefix_(std::move(name)) {
  open_chunks(chunks);
}

void CorpusFile::open_chunks(const std::vector<Path>& files) {
  chunks_ = std::make_shared<const PackedChunks>(files);
  type_ = chunks_->type();
  sequences_ = documents_ = chunks_->count();
}

void CorpusFile::open_indexed() {
  index_ = std::make_unique<const MappedFile>(part_of(prefix_, ".idx"));
  ids_ = std::make_unique<const MappedFile>(part_of(prefix_, ".bin"));
  refuse_lfs_pointer(prefix_ + ".idx", index_->bytes());
  refuse_lfs_pointer(prefix_ + ".bin", ids_->bytes());
  read_header();
  // Starts at the end, where a truncated .bin shows.
  const int64_t stride = sequences_ <= kSmallIndex ? 1 : sequences_ / kPlacesChecked;
  for (int64_t sequence = sequences_ - 1; sequence >= 0; sequence -= stride) {
    const int64_t begin = tokens_of(sequence).begin;
    if (sequence > 0 && begin != tokens_of(sequence - 1).end) is_gapless_ = false;
  }
  const bool is_covered = documents_ == 0
                              ? sequences_ == 0
                              : sequences_of(0).begin == 0 && sequences_of(documents_ - 1).end == sequences_;
  if (!is_covered)
    fail_input("{}.idx: its documents do not cover its {} sequences. {}", prefix_, sequences_, kRemedy);
}

void CorpusFile::read_header() {
  const std::string_view index = index_->bytes();
  if (index.starts_with("TNTIDX")) {
    fail_input("{}.idx: is in Megatron's older lazy format. Build it again with 'lathe corpus build'.",
               prefix_);
  }
  if (!index.starts_with(kCorpusMagic) || std::ssize(index) < kHeaderBytes)
    fail_input("{}.idx: does not start as a Megatron index does. {}", prefix_, kRemedy);
  if (const auto version = number_at<uint64_t>(&index[kVersionAt]); version != kCorpusVersion)
    fail_input("{}.idx: is of version {}, and only {} is known. {}", prefix_, version, kCorpusVersion,
               kRemedy);
  const auto code = number_at<uint8_t>(&index[kTypeAt]);
  const std::optional<IdType> type = id_type_of(code);
  if (!type)
    fail_input("{}.idx: type code {} is not one of whole numbers, so these are not token ids.", prefix_,
               code);
  type_ = *type;

  const auto sequences = number_at<uint64_t>(&index[kSequencesAt]);
  const auto bounds = number_at<uint64_t>(&index[kBoundsAt]);
  const uint64_t size = index.size();
  const uint64_t needed = kHeaderBytes + kBytesPerSequence * sequences + kBytesPerBound * bounds;
  // The first two tests keep `needed` from having wrapped.
  if (sequences > size || bounds > size || bounds == 0 || (size != needed && size != needed + sequences)) {
    fail_input("{}.idx: {} bytes do not fit the {} sequences and {} document bounds that it lists. {}",
               prefix_, size, sequences, bounds, kRemedy);
  }
  has_modes_ = size != needed;
  sequences_ = static_cast<int64_t>(sequences);
  documents_ = static_cast<int64_t>(bounds) - 1;
}

int64_t CorpusFile::stored_tokens() const {
  return chunks_ ? chunks_->tokens_of(sequences_ - 1).end : std::ssize(ids_->bytes()) / id_bytes(type_);
}

IndexRange CorpusFile::sequences_of(int64_t document) const {
  if (chunks_) return {document, document + 1};
  const char* bound =
      &index_->bytes()[kHeaderBytes + kBytesPerSequence * sequences_ + kBytesPerBound * document];
  const IndexRange range{number_at<int64_t>(bound), number_at<int64_t>(bound + kBytesPerBound)};
  if (range.begin < 0 || range.begin > range.end || range.end > sequences_) {
    fail_input("{}.idx: document {} runs from sequence {} to {}, of {}. {}", prefix_, document, range.begin,
               range.end, sequences_, kRemedy);
  }
  return range;
}

IndexRange CorpusFile::tokens_of(int64_t sequence) const {
  if (chunks_) return chunks_->tokens_of(sequence);
  const char* lengths = &index_->bytes()[kHeaderBytes];
  const int64_t length = number_at<int32_t>(lengths + 4 * sequence);
  const auto offset = number_at<int64_t>(lengths + 4 * sequences_ + 8 * sequence);
  const int64_t width = id_bytes(type_);
  if (length < 0 || offset < 0 || offset % width != 0) {
    fail_input("{}.idx: sequence {} has the impossible length {} or offset {}. {}", prefix_, sequence, length,
               offset, kRemedy);
  }
  if (offset / width > stored_tokens() - length) {
    fail_input(
        "{}.bin: has {} bytes, but sequence {} is {} tokens from byte {}. It was cut short, or belongs to "
        "another index. {}",
        prefix_, ids_->bytes().size(), sequence, length, offset, kRemedy);
  }
  return {offset / width, offset / width + length};
}

void CorpusFile::read(int64_t first_token, std::span<int32_t> ids) const {
  if (first_token < 0 || first_token > stored_tokens() - std::ssize(ids))
    fail("{}.bin: has no {} tokens from {}", prefix_, ids.size(), first_token);
  with_id_type(type_, [&]<class Id>(Id, const char*) {
    std::string_view stored;
    for (int64_t i = 0; i < std::ssize(ids); ++i, stored.remove_prefix(sizeof(Id))) {
      if (stored.empty())
        stored =
            chunks_ ? chunks_->bytes_from(first_token + i) : ids_->bytes().substr(first_token * sizeof(Id));
      const int64_t id{number_at<Id>(stored.data())};
      if (id < 0 || id >= std::numeric_limits<int32_t>::max())
        fail_input("{}{}: token {} is {}, which is not an id. {}", prefix_, chunks_ ? "" : ".bin",
                   first_token + i, id, kRemedy);
      ids[i] = static_cast<int32_t>(id);
    }
  });
}

int64_t CorpusFile::read_document(int64_t document, int64_t most, std::vector<int32_t>& ids) const {
  int64_t length = 0;
  const IndexRange sequences = sequences_of(document);
  for (int64_t sequence = sequences.begin; sequence < sequences.end; ++sequence) {
    const IndexRange tokens = tokens_of(sequence);
    const int64_t count = std::clamp<int64_t>(most - std::ssize(ids), 0, tokens.size());
    ids.resize(ids.size() + count);
    read(tokens.begin, std::span(ids).last(count));
    length += tokens.size();
  }
  return length;
}

void CorpusFile::warn_of_oddities() const {
  if (has_modes_) warn(fmt::format("{}.idx: the modes of its multimodal sequences are ignored", prefix_));
  const int64_t listed = sequences_ == 0 ? 0 : tokens_of(sequences_ - 1).end;
  if (is_gapless_ && listed < stored_tokens()) {
    warn(
        fmt::format("{}.bin: holds {} tokens more than its index lists, which are not read. Some versions of "
                    "Megatron-DeepSpeed leave each end-of-document token out of the count.",
                    prefix_, format_count(stored_tokens() - listed)));
  }
}

CorpusFile::Totals CorpusFile::check_index() const {
  constexpr int64_t kEntriesHeld = 1 << 18;
  Totals totals;
  for (int64_t entry = 0; entry < std::max(sequences_, documents_); ++entry) {
    if (entry % kEntriesHeld == 0) release();
    if (entry < documents_) sequences_of(entry);
    const int64_t length = entry < sequences_ ? tokens_of(entry).size() : 0;
    totals.tokens += length;
    totals.longest_sequence = std::max(totals.longest_sequence, length);
  }
  return totals;
}

void CorpusFile::release() const {
  if (chunks_) return chunks_->release();
  index_->release(index_->bytes());
  ids_->release(ids_->bytes());
}

}  // namespace lathe
