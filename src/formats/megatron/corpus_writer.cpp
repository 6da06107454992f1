#include "formats/megatron/corpus_writer.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/little_endian.h"
#include "formats/repository_files.h"

namespace lathe {
namespace {

constexpr int64_t kLongestSequence = std::numeric_limits<int32_t>::max();
constexpr size_t kBlockBytes = 1 << 20;

template <class Number>
std::string_view bytes_in(std::span<const Number> numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes()};
}

}  // namespace

// Unlike an AtomicFile it is buffered, may have holes and can be read back. It is removed unless it is
// renamed.
class CorpusWriter::ScratchFile {
 public:
  explicit ScratchFile(const std::string& name)
      : path_(fmt::format("{}.{}.partial", name, ::getpid())), file_(std::fopen(path_.c_str(), "w+be")) {
    if (!file_) fail_input("{}: cannot write there: {}. Choose another --out.", name, std::strerror(errno));
    std::setvbuf(file_, buffer_.data(), _IOFBF, buffer_.size());
  }
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile() {
    std::fclose(file_);
    ::unlink(path_.c_str());
  }

  void skip(int64_t bytes) { hole_ += bytes; }

  void write(std::string_view bytes) {
    if (hole_ > 0) check(::fseeko(file_, std::exchange(hole_, 0), SEEK_CUR) == 0);
    if (!bytes.empty()) check(std::fwrite(bytes.data(), 1, bytes.size(), file_) == bytes.size());
  }

  template <class Use>
  void read_back(const Use& use) {
    check(::fseeko(file_, 0, SEEK_SET) == 0);
    std::string block(kBlockBytes, '\0');
    while (const size_t count = std::fread(block.data(), 1, block.size(), file_))
      use(std::string_view(block.data(), count));
    check(!std::ferror(file_));
  }

  void sync() {
    const int descriptor = ::fileno(file_);
    check(std::fflush(file_) == 0 && ::ftruncate(descriptor, ::ftello(file_) + hole_) == 0 &&
          ::fsync(descriptor) == 0);
  }

  void rename(const std::string& name) { check(std::rename(path_.c_str(), name.c_str()) == 0); }

 private:
  void check(bool has_worked) const {
    if (!has_worked) fail("{}: cannot write: {}. No corpus was made.", path_, std::strerror(errno));
  }

  std::string path_;
  std::vector<char> buffer_ = std::vector<char>(256 << 10);
  std::FILE* file_;
  int64_t hole_ = 0;  // bytes to skip before the next write
};

IdType id_type_for(int64_t vocabulary) {
  constexpr int64_t kMegatronsLimit = 65500;
  return vocabulary < kMegatronsLimit ? IdType::u16 : IdType::i32;
}

CorpusWriter::CorpusWriter(const Path& path, IdType type, bool overwrite)
    : prefix_(corpus_prefix(path)), type_(type), overwrite_(overwrite) {
  if (!path.has_filename() || path.filename() == "." || path.filename() == "..")
    fail_input("{}: is a folder. Name the start of the two files, such as {}.", prefix_,
               (path / "web").string());
  check_vacant();
  if (path.has_parent_path()) make_folder(path.parent_path());
  ids_ = std::make_unique<ScratchFile>(prefix_ + ".bin");
  lengths_ = std::make_unique<ScratchFile>(prefix_ + ".lengths");
  bounds_ = std::make_unique<ScratchFile>(prefix_ + ".bounds");
  bounds_->write(bytes_of(sequences_));
}

CorpusWriter::~CorpusWriter() = default;

void CorpusWriter::check_vacant() const {
  for (const char* extension : {".bin", ".idx"}) {
    if (!overwrite_ && is_present(prefix_ + extension))
      fail_input("{}{}: already exists. Choose another --out, or pass --overwrite.", prefix_, extension);
  }
}

void CorpusWriter::append(std::span<const int32_t> ids) {
  if (type_ == IdType::u16) {
    ids_->write(bytes_in<uint16_t>(std::vector<uint16_t>(ids.begin(), ids.end())));
  } else {
    ids_->write(bytes_in(ids));
  }
  extend_sequence(std::ssize(ids));
}

void CorpusWriter::append_zeros(int64_t count) {
  ids_->skip(count * id_bytes(type_));
  extend_sequence(count);
}

void CorpusWriter::extend_sequence(int64_t count) {
  tokens_ += count;
  while (open_length_ + count > kLongestSequence) {
    count -= kLongestSequence - std::exchange(open_length_, kLongestSequence);
    end_sequence();
  }
  open_length_ += count;
}

void CorpusWriter::end_sequence() {
  lengths_->write(bytes_of(static_cast<int32_t>(std::exchange(open_length_, 0))));
  ++sequences_;
}

void CorpusWriter::end_document() {
  bounds_->write(bytes_of(sequences_));
  ++documents_;
}

void CorpusWriter::write_index(AtomicFile& index) {
  const auto copy = [&](std::string_view block) { index.write(block); };
  index.write(std::string(kCorpusMagic) + bytes_of(kCorpusVersion) + bytes_of(type_) + bytes_of(sequences_) +
              bytes_of(documents_ + 1));
  lengths_->read_back(copy);
  const int64_t width = id_bytes(type_);
  int64_t offset = 0;
  lengths_->read_back([&](std::string_view block) {
    std::vector<int64_t> offsets;
    for (size_t at = 0; at < block.size(); at += sizeof(int32_t)) {
      offsets.push_back(offset);
      offset += number_at<int32_t>(&block[at]) * width;
    }
    index.write(bytes_in<int64_t>(offsets));
  });
  bounds_->read_back(copy);
}

void CorpusWriter::commit() {
  AtomicFile index(prefix_ + ".idx");
  write_index(index);
  ids_->sync();
  check_vacant();
  // Removes the old index first and renames the new one last, so that an index never sits beside the wrong
  // .bin.
  std::filesystem::remove(prefix_ + ".idx");
  ids_->rename(prefix_ + ".bin");
  index.commit();
}

}  // namespace lathe
