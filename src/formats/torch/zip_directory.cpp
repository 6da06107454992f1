#include "formats/torch/zip_directory.h"

// minizip, not libzip: only minizip tells where an entry's data starts, and it loads no crypto library.
#include <minizip/unzip.h>

#include <algorithm>
#include <memory>

#include "core/error.h"

namespace lathe {
namespace {

constexpr uint64_t kMostEntries = 1 << 20;

void require_intact(bool is_intact) {
  if (!is_intact)
    fail_input("is damaged: its ZIP directory does not fit its contents. Download or copy it again.");
}

// minizip reports an interrupted download like any other damage.
void refuse_truncated(std::string_view archive) {
  constexpr size_t kEndRecordBytes = 22, kLongestComment = 0xffff;
  archive.remove_prefix(archive.size() - std::min(archive.size(), kEndRecordBytes + kLongestComment));
  const size_t end_record = archive.rfind("PK\5\6");
  if (end_record == archive.npos || end_record + kEndRecordBytes > archive.size())
    fail_input("is incomplete: the end of its ZIP directory is missing. Download or copy it again.");
}

}  // namespace

std::map<std::string, std::string_view> read_zip_directory(const Path& path, std::string_view mapped) {
  refuse_truncated(mapped);
  const std::unique_ptr<void, decltype(&unzClose)> archive(unzOpen64(path.c_str()), unzClose);
  unzFile zip = archive.get();
  unz_global_info64 directory{};
  require_intact(zip != nullptr && unzGetGlobalInfo64(zip, &directory) == UNZ_OK);
  if (directory.number_entry > kMostEntries)
    fail_input("lists more than {} ZIP entries, the limit.", kMostEntries);
  std::map<std::string, std::string_view> entries;
  std::string name(UINT16_MAX + 1, '\0');
  for (uint64_t index = 0; index < directory.number_entry; ++index) {
    unz_file_info64 entry{};
    require_intact((index == 0 ? unzGoToFirstFile(zip) : unzGoToNextFile(zip)) == UNZ_OK);
    require_intact(unzGetCurrentFileInfo64(zip, &entry, name.data(), name.size(), nullptr, 0, nullptr, 0) ==
                   UNZ_OK);
    if (entry.compression_method != 0 || (entry.flag & 1) != 0) {
      fail_input(
          "is a compressed or encrypted ZIP archive. If it holds a checkpoint, unpack it. If it is one, "
          "save it again with torch.save().");
    }
    // Opening an entry reads its local header and none of its data.
    require_intact(unzOpenCurrentFile2(zip, nullptr, nullptr, /*raw=*/1) == UNZ_OK);
    const uint64_t start = unzGetCurrentFileZStreamPos64(zip), size = entry.uncompressed_size;
    unzCloseCurrentFile(zip);
    require_intact(size == entry.compressed_size && start <= mapped.size() && size <= mapped.size() - start);
    require_intact(entries.emplace(name.substr(0, entry.size_filename), mapped.substr(start, size)).second);
  }
  return entries;
}

}  // namespace lathe
