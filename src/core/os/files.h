#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace lathe {

using Path = std::filesystem::path;

// Reads pipes too. Throws InputError, naming the file, if it cannot be read.
std::string read_file(const Path& path);

// Drops a leading UTF-8 byte-order mark.
std::string_view without_bom(std::string_view text);

// Creates a folder and its parents; throws InputError if that is impossible.
void make_folder(const Path& path);

// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return {data_, size_}; }

  // Drops the pages of `range`, a part of bytes(), from resident memory. They stay readable.
  void release(std::string_view range) const;

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
};

// Writes a temporary file, syncs it and renames it, so that readers see the old file or all of the new one.
// Without commit() nothing is left behind.
class AtomicFile {
 public:
  explicit AtomicFile(Path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  void commit();

 private:
  Path path_;
  Path temporary_;
  int descriptor_ = -1;
};

// Writes a whole file through AtomicFile.
void write_file(const Path& path, std::string_view bytes);

}  // namespace lathe
