#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "core/os/files.h"
#include "hub/listing.h"
#include "hub/repository.h"
#include "hub/settings.h"

namespace lathe {

bool is_commit(std::string_view revision);

// One repository's folder in the cache that huggingface_hub keeps. The caller has checked every name.
class HubCache {
 public:
  HubCache(const HubSettings& settings, const HubRepository& repository);

  const Path& folder() const { return folder_; }
  Path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  Path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }
  Path lock(const std::string& etag) const;

  // Empty if the cache has not seen `revision`.
  std::string commit_of(const std::string& revision) const;
  bool is_known_missing(const std::string& commit, const std::string& file) const;
  // Null if the cache has none.
  const Listing* listing(const std::string& commit) const;

  // These three only save later requests, so a read-only cache is no error.
  void remember_commit(const std::string& revision, const std::string& commit) const;
  void remember_missing(const std::string& commit, const std::string& file) const;
  void remember_listing(const std::string& commit, const Listing& files) const;

  // Makes the blob appear in the snapshot.
  void link(const std::string& commit, const std::string& file, const std::string& etag) const;

 private:
  Path missing_marker(const std::string& commit, const std::string& file) const;
  Path listing_file(const std::string& commit) const { return folder_ / "trees" / (commit + ".json"); }

  Path folder_;
  bool symlinks_;
  mutable std::map<std::string, std::optional<Listing>> listings_;  // by commit, as they are read
};

// Holds the lock that huggingface_hub takes on a blob, waiting for whoever has it.
class BlobLock {
 public:
  BlobLock(const Path& path, const std::string& file);
  BlobLock(const BlobLock&) = delete;
  BlobLock& operator=(const BlobLock&) = delete;
  ~BlobLock();

 private:
  int descriptor_;
};

// A download in progress. Its bytes are kept after a failure, so that the next run can resume.
class PartialBlob {
 public:
  explicit PartialBlob(Path blob);
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;
  ~PartialBlob();

  int64_t size() const { return size_; }
  void append(std::string_view bytes);
  void clear();
  // Compares the bytes with the blob's name, where that is a SHA-256 or a git object's SHA-1.
  bool matches_name() const;
  void publish();

 private:
  [[noreturn]] void fail_writing() const;

  Path blob_;
  Path path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

}  // namespace lathe
