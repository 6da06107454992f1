#include "formats/torch/zip_directory.h"

#include <algorithm>

#include "core/error.h"
#include "core/little_endian.h"

namespace lathe {
namespace {

// Each record's signature, and its size without the names and extra fields that follow it.
struct ZipRecord {
  std::string_view signature;
  uint64_t size;
};
constexpr ZipRecord kEnd{"PK\5\6", 22}, kLocator64{"PK\6\7", 20}, kEnd64{"PK\6\6", 56};
constexpr ZipRecord kCentral{"PK\1\2", 46}, kLocal{"PK\3\4", 30};

constexpr uint64_t kLongestComment = 0xffff;
constexpr uint64_t kInZip64Field = 0xffffffff;
constexpr uint64_t kMaxEntries = 1 << 20;

[[noreturn]] void fail_directory() {
  fail_input("is damaged: its ZIP directory does not fit its contents. Download or copy it again.");
}

std::string_view part_of(std::string_view bytes, uint64_t at, uint64_t size) {
  if (at > bytes.size() || size > bytes.size() - at) fail_directory();
  return bytes.substr(at, size);
}

template <class Number>
uint64_t field(std::string_view bytes, uint64_t at) {
  return number_at<Number>(part_of(bytes, at, sizeof(Number)).data());
}

std::string_view record_at(std::string_view archive, uint64_t at, const ZipRecord& kind) {
  const std::string_view record = part_of(archive, at, kind.size);
  if (!record.starts_with(kind.signature)) fail_directory();
  return record;
}

struct ZipDirectory {
  uint64_t entries = 0, start = 0;
};

ZipDirectory find_directory(std::string_view archive) {
  const uint64_t tail = archive.size() - std::min(archive.size(), kEnd.size + kLongestComment);
  const size_t found = archive.substr(tail).rfind(kEnd.signature);
  if (found == archive.npos || tail + found + kEnd.size > archive.size())
    fail_input("is incomplete: the end of its ZIP directory is missing. Download or copy it again.");
  const uint64_t at = tail + found;
  if (at >= kLocator64.size && archive.substr(at - kLocator64.size).starts_with(kLocator64.signature)) {
    const std::string_view end =
        record_at(archive, field<uint64_t>(archive, at - kLocator64.size + 8), kEnd64);
    return {field<uint64_t>(end, 32), field<uint64_t>(end, 48)};
  }
  const std::string_view end = record_at(archive, at, kEnd);
  return {field<uint16_t>(end, 10), field<uint32_t>(end, 16)};
}

// Extra fields are a tag, a length and a body each.
std::string_view zip64_field(std::string_view extras) {
  for (uint64_t at = 0;; at += 4 + field<uint16_t>(extras, at + 2)) {
    if (field<uint16_t>(extras, at) == 1) return part_of(extras, at + 4, field<uint16_t>(extras, at + 2));
  }
}

}  // namespace

std::map<std::string_view, std::string_view> read_zip_directory(std::string_view archive) {
  const ZipDirectory directory = find_directory(archive);
  if (directory.entries > kMaxEntries) fail_input("lists more than {} ZIP entries, the limit.", kMaxEntries);
  std::map<std::string_view, std::string_view> entries;
  uint64_t at = directory.start;
  for (uint64_t index = 0; index < directory.entries; ++index) {
    const std::string_view central = record_at(archive, at, kCentral);
    const std::string_view name = part_of(archive, at + kCentral.size, field<uint16_t>(central, 28));
    const std::string_view extras =
        part_of(archive, at + kCentral.size + name.size(), field<uint16_t>(central, 30));
    at += kCentral.size + name.size() + extras.size() + field<uint16_t>(central, 32);
    if (field<uint16_t>(central, 10) != 0 || (field<uint16_t>(central, 8) & 1) != 0) {
      fail_input(
          "is a compressed or encrypted ZIP archive. If it holds a checkpoint, unpack it. If it is one, "
          "save it again with torch.save().");
    }
    // Those that do not fit 32 bits are in the ZIP64 field, in this order.
    uint64_t size = field<uint32_t>(central, 24), packed_size = field<uint32_t>(central, 20),
             start = field<uint32_t>(central, 42), wide = 0;
    for (uint64_t* number : {&size, &packed_size, &start}) {
      if (*number == kInZip64Field) *number = field<uint64_t>(zip64_field(extras), 8 * wide++);
    }
    // The local header's extra field is not the directory's: PyTorch pads with it.
    const std::string_view local = record_at(archive, start, kLocal);
    start += kLocal.size + field<uint16_t>(local, 26) + field<uint16_t>(local, 28);
    if (size != packed_size || !entries.emplace(name, part_of(archive, start, size)).second) fail_directory();
  }
  return entries;
}

}  // namespace lathe
