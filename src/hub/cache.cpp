#include "hub/cache.h"

#include <fcntl.h>
#include <nettle/nettle-meta.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstring>
#include <vector>

#include "core/ascii.h"
#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "formats/repository_files.h"
#include "hub/retry.h"

namespace lathe {
namespace {

bool is_digest(std::string_view text, const nettle_hash& hash) {
  return text.size() == size_t{2} * hash.digest_size &&
         text.find_first_not_of("0123456789abcdef") == text.npos;
}

std::string digest_of(const nettle_hash& hash, std::string_view prefix, const MappedFile& file) {
  constexpr size_t kBlock = 16 << 20;
  std::vector<std::max_align_t> state(hash.context_size / sizeof(std::max_align_t) + 1);
  const auto add = [&](std::string_view bytes) {
    hash.update(state.data(), bytes.size(), reinterpret_cast<const uint8_t*>(bytes.data()));
  };
  hash.init(state.data());
  add(prefix);
  for (size_t at = 0; at < file.bytes().size(); at += kBlock) {
    const std::string_view block = file.bytes().substr(at, kBlock);
    add(block);
    file.release(block);
  }
  std::vector<uint8_t> digest(hash.digest_size);
  hash.digest(state.data(), digest.size(), digest.data());
  std::string hex;
  for (const uint8_t byte : digest) hex += fmt::format("{:02x}", byte);
  return hex;
}

void write_if_possible(const Path& path, std::string_view bytes) {
  try {
    make_folder(path.parent_path());
    write_file(path, bytes);
  } catch (const Error&) {
    // The next run asks the hub again.
  }
}

int open_for_writing(const Path& path) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) {
    fail_input("{}: cannot write: {}. Set HF_HUB_CACHE to a folder that you can write to.", path.string(),
               std::strerror(errno));
  }
  return descriptor;
}

}  // namespace

bool is_commit(std::string_view revision) { return is_digest(revision, nettle_sha1); }

HubCache::HubCache(const HubSettings& settings, const HubRepository& repository)
    : symlinks_(settings.symlinks) {
  std::string name = repository.name;
  if (const size_t slash = name.find('/'); slash != name.npos) name.replace(slash, 1, "--");
  folder_ = settings.cache / fmt::format("{}s--{}", repository.noun(), name);
}

Path HubCache::lock(const std::string& etag) const {
  return folder_.parent_path() / ".locks" / folder_.filename() / (etag + ".lock");
}

Path HubCache::missing_marker(const std::string& commit, const std::string& file) const {
  return folder_ / ".no_exist" / commit / file;
}

std::string HubCache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  const Path ref = folder_ / "refs" / revision;
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(ref, ignored)) return "";
  const std::string commit(trimmed(read_file(ref)));
  return is_commit(commit) ? commit : "";
}

bool HubCache::is_known_missing(const std::string& commit, const std::string& file) const {
  if (is_present(missing_marker(commit, file))) return true;
  const Listing* files = listing(commit);
  return files && !files->contains(file);
}

const Listing* HubCache::listing(const std::string& commit) const {
  const auto [entry, is_new] = listings_.try_emplace(commit);
  if (is_new && is_present(listing_file(commit)))
    entry->second = listing_from_json(parse_json_or_null(read_file(listing_file(commit))));
  return entry->second ? &*entry->second : nullptr;
}

void HubCache::remember_listing(const std::string& commit, const Listing& files) const {
  // The hub masks the hashes of a gated repository, and huggingface_hub would take the masks for names.
  const bool has_hashes = std::all_of(files.begin(), files.end(), [](const auto& file) {
    return is_digest(file.second.etag(), nettle_sha1) || is_digest(file.second.etag(), nettle_sha256);
  });
  if (!has_hashes || listing(commit)) return;
  write_if_possible(listing_file(commit), to_line(listing_to_json(files)));
  listings_.erase(commit);  // which remembers that there was none
}

void HubCache::remember_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit) write_if_possible(folder_ / "refs" / revision, commit);
}

void HubCache::remember_missing(const std::string& commit, const std::string& file) const {
  write_if_possible(missing_marker(commit, file), "");
}

void HubCache::link(const std::string& commit, const std::string& file, const std::string& etag) const {
  const Path path = snapshot(commit) / file;
  if (is_present(path)) return;
  make_folder(path.parent_path());
  std::error_code error;
  std::filesystem::remove(path, error);  // a link whose blob is gone
  if (symlinks_)
    std::filesystem::create_symlink(blob(etag).lexically_relative(path.parent_path()), path, error);
  if (is_present(path)) return;
  AtomicFile copy(path);
  copy.write(MappedFile(blob(etag)).bytes());
  copy.commit();
}

BlobLock::BlobLock(const Path& path, const std::string& file) : descriptor_(open_for_writing(path)) {
  // On a file system without locks, the checksum still catches two writers.
  const auto is_held = [&] { return ::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; };
  if (!is_held()) return;
  note(fmt::format("waiting for another process that is downloading {}", file));
  try {
    while (is_held()) sleep_interruptibly(0.05);
  } catch (...) {
    ::close(descriptor_);
    throw;
  }
}

BlobLock::~BlobLock() { ::close(descriptor_); }

PartialBlob::PartialBlob(Path blob)
    : blob_(std::move(blob)),
      path_(blob_.string() + ".incomplete"),
      descriptor_(open_for_writing(path_)),
      size_(::lseek(descriptor_, 0, SEEK_END)) {}

PartialBlob::~PartialBlob() {
  if (size_ == 0) ::unlink(path_.c_str());
  ::close(descriptor_);
}

void PartialBlob::fail_writing() const {
  fail("{}: cannot write: {}. Free some space or set HF_HUB_CACHE, then run this again.", path_.string(),
       std::strerror(errno));
}

void PartialBlob::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_writing();
    bytes.remove_prefix(count);
    size_ += count;
  }
}

void PartialBlob::clear() {
  if (::ftruncate(descriptor_, 0) != 0) fail_writing();
  size_ = 0;
}

bool PartialBlob::matches_name() const {
  const std::string name = blob_.filename();
  const MappedFile file(path_);
  if (is_digest(name, nettle_sha256)) return digest_of(nettle_sha256, "", file) == name;
  if (!is_digest(name, nettle_sha1)) return true;
  return digest_of(nettle_sha1, fmt::format("blob {}", size_) + '\0', file) == name;
}

void PartialBlob::publish() {
  if (::fsync(descriptor_) != 0 || ::rename(path_.c_str(), blob_.c_str()) != 0) fail_writing();
}

}  // namespace lathe
