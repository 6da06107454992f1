#include "formats/megatron/packed_chunks.h"

#include <algorithm>

#include "core/error.h"
#include "core/little_endian.h"
#include "formats/repository_files.h"

namespace lathe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kChunkMagic = "LITPKDS";
constexpr int64_t kChunkVersionAt = 7, kChunkTypeAt = 15, kChunkTokensAt = 16, kChunkHeaderBytes = 24;
// Linux lets a process map 65,530 regions unless it is told otherwise.
constexpr size_t kMaxChunks = 60'000;
// The header does not say which token pads. A shorter run of one token at a chunk's end may be text.
constexpr int64_t kShortestPadding = 16;

bool has_chunk_name(const Path& path) {
  constexpr size_t kDigits = 10;
  const std::string stem = path.stem().string();
  const size_t last = stem.find_last_not_of("0123456789");
  return path.extension() == ".bin" && !stem.starts_with('.') && last != stem.npos && stem[last] == '_' &&
         stem.size() - last == kDigits + 1;
}

IdType read_chunk_header(const Path& path, std::string_view bytes) {
  refuse_lfs_pointer(path, bytes);
  const auto refuse = [&](std::string_view cause) {
    fail_input("{}: {}. Copy or prepare this chunk again.", path.string(), cause);
  };
  if (!bytes.starts_with(kChunkMagic) || std::ssize(bytes) < kChunkHeaderBytes)
    refuse("does not start as lit-llama's packed chunks do");
  if (const auto version = number_at<uint64_t>(&bytes[kChunkVersionAt]); version != 1)
    refuse(fmt::format("is of version {}, and only 1 is known", version));
  const auto type = id_type_of(bytes[kChunkTypeAt]);
  if (!type) refuse("does not hold whole numbers, so these are not token ids");
  const auto tokens = number_at<uint64_t>(&bytes[kChunkTokensAt]);
  if (tokens > bytes.size() || kChunkHeaderBytes + tokens * id_bytes(type.value()) != bytes.size())
    refuse(fmt::format("its {} bytes do not fit the {} tokens that it lists", bytes.size(), tokens));
  return type.value();
}

int64_t count_without_padding(std::string_view ids, int64_t width) {
  const int64_t count = std::ssize(ids) / width;
  int64_t kept = count;
  while (kept > 0 && ids.substr((kept - 1) * width, width) == ids.substr((count - 1) * width)) --kept;
  return count - kept < kShortestPadding ? count : kept;
}

}  // namespace

std::vector<Path> find_packed_chunks(const Path& path) {
  std::error_code error;
  if (is_present(corpus_prefix(path) + ".idx")) return {};
  const bool is_folder = fs::is_directory(path, error);
  if (!is_folder && is_present(path)) {
    if (path.extension() == ".bin" &&
        (has_chunk_name(path) || read_start(path, kChunkMagic.size()) == kChunkMagic))
      return {path};
    return {};
  }
  if (is_present(path.string() + ".bin")) return {};
  const std::string start = is_folder ? "" : path.filename().string() + "_";
  std::vector<Path> files;
  for (const auto& entry : fs::directory_iterator(is_folder                ? path
                                                  : path.has_parent_path() ? path.parent_path()
                                                                           : ".",
                                                  error)) {
    if (!entry.path().filename().string().starts_with(start)) continue;
    if (entry.path().extension() == ".idx") return {};
    if (has_chunk_name(entry.path())) files.push_back(entry.path());
  }
  std::sort(files.begin(), files.end());
  return files;
}

PackedChunks::PackedChunks(const std::vector<Path>& files) {
  if (files.size() > kMaxChunks) {
    fail_input(
        "{} is one of {} chunks, and at most {} can be open. Join them in groups with 'lathe corpus merge'.",
        files.front().string(), files.size(), kMaxChunks);
  }
  for (const Path& path : files) {
    const MappedFile& file = *chunks_.emplace_back(std::make_unique<const MappedFile>(path));
    const IdType type = read_chunk_header(path, file.bytes());
    if (chunks_.size() > 1 && type != type_) {
      fail_input("{}: holds {} ids, but {} holds {}. Use chunks of one tokenizer.", path.string(),
                 id_type_name(type), files.front().string(), id_type_name(type_));
    }
    type_ = type;
    starts_.push_back(starts_.back() +
                      count_without_padding(file.bytes().substr(kChunkHeaderBytes), id_bytes(type)));
    file.release(file.bytes());
  }
}

std::string_view PackedChunks::bytes_from(int64_t token) const {
  const int64_t chunk = std::upper_bound(starts_.begin(), starts_.end(), token) - starts_.begin() - 1;
  const IndexRange range = tokens_of(chunk);
  const int64_t width = id_bytes(type_);
  return chunks_[chunk]->bytes().substr(kChunkHeaderBytes + (token - range.begin) * width,
                                        (range.end - token) * width);
}

void PackedChunks::release() const {
  for (const auto& chunk : chunks_) chunk->release(chunk->bytes());
}

}  // namespace lathe
