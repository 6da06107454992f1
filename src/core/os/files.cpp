#include "core/os/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>

#include "core/error.h"
#include "core/limits.h"
#include "core/os/folders.h"
#include "core/os/mappings.h"
#include "core/progress.h"

namespace lathe {
namespace {

class InputFile {
 public:
  explicit InputFile(const Path& path) : descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (descriptor < 0) fail_input("{}: {}. Check the path.", path.string(), std::strerror(errno));
    if (::fstat(descriptor, &status) != 0 || S_ISDIR(status.st_mode)) {
      ::close(descriptor);
      fail_input("{}: is a folder. Name a file.", path.string());
    }
  }
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile() { ::close(descriptor); }

  const int descriptor;
  struct stat status {};
};

[[noreturn]] void fail_writing(const Path& path) {
  fail("{}: cannot write: {}. Any earlier file of that name is unchanged.", path.string(),
       std::strerror(errno));
}

}  // namespace

std::string read_file(const Path& path) { return read_small_file(path, INT64_MAX); }

std::string read_small_file(const Path& path, int64_t most_bytes) {
  const auto check_size = [&](int64_t size) {
    if (size > most_bytes)
      fail_input("{}: is larger than {}, the limit for such a file. Check that it is the right one.",
                 path.string(), format_bytes(most_bytes));
  };
  const InputFile file(path);
  check_size(file.status.st_size);
  std::string bytes;
  bytes.reserve(file.status.st_size);
  char block[1 << 16];
  while (const ssize_t count = ::read(file.descriptor, block, sizeof block)) {
    if (count > 0) {
      check_size(std::ssize(bytes) + count);
      bytes.append(block, count);
    } else if (errno != EINTR) {
      fail_input("{}: cannot read: {}", path.string(), std::strerror(errno));
    }
  }
  return bytes;
}

std::string_view without_bom(std::string_view text) {
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

void make_folder(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) fail_input("{}: cannot create this folder: {}", path.string(), error.message());
}

MappedFile::MappedFile(const Path& path) {
  const InputFile file(path);
  size_ = file.status.st_size;
  if (size_ == 0) return;
  void* data = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.descriptor, 0);
  if (data == MAP_FAILED) fail("{}: cannot map: {}", path.string(), std::strerror(errno));
  data_ = static_cast<char*>(data);
  track_mapping(bytes(), path, file.status.st_ino);
}

MappedFile::~MappedFile() {
  if (!data_) return;
  forget_mapping(bytes());
  ::munmap(data_, size_);
}

void MappedFile::release(std::string_view range) const {
  const size_t offset = range.data() - data_;
  const size_t lead = offset % ::sysconf(_SC_PAGESIZE);
  ::madvise(data_ + offset - lead, range.size() + lead, MADV_DONTNEED);
}

AtomicFile::AtomicFile(Path path) : path_(std::move(path)) {
  static std::atomic<int> count;
  temporary_ = fmt::format("{}.{}-{}{}", path_.string(), ::getpid(), count++, kUnfinishedEnding);
  descriptor_ = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_writing(path_);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ < 0) return;
  ::close(descriptor_);
  ::unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno != EINTR) {
      fail_writing(path_);
    }
  }
}

void AtomicFile::commit() {
  if (::fsync(descriptor_) != 0 || ::rename(temporary_.c_str(), path_.c_str()) != 0) fail_writing(path_);
  ::close(descriptor_);
  descriptor_ = -1;
  // The rename survives a power cut only once the folder is synced too.
  sync_folder(path_.has_parent_path() ? path_.parent_path() : ".");
}

void write_file(const Path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

}  // namespace lathe
