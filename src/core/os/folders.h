#pragma once

#include <vector>

#include "core/os/files.h"

namespace lathe {

// The suffix of an AtomicFile's temporary file.
constexpr std::string_view kUnfinishedEnding = ".partial";

// Removes what killed processes left of their AtomicFiles. Nobody may be writing to the folder.
void remove_unfinished_files(const Path& folder);

// Removes those that are there, and any subfolder that this empties.
void remove_files(const Path& folder, const std::vector<Path>& names);

// Whether `path` is `folder` or lies below it, once links are followed.
bool is_within(const Path& path, const Path& folder);

// False if either does not exist.
bool is_same_folder(const Path& a, const Path& b);

// Makes the folder's list of names survive a power cut.
void sync_folder(const Path& folder);

// An exclusive lock on a folder, held until it is destroyed or the process ends. On a file system without
// locks, it always counts as held.
class FolderLock {
 public:
  // Waits up to `seconds` for the lock.
  FolderLock(const Path& folder, double seconds);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  bool is_held() const { return held_; }

 private:
  int descriptor_;
  bool held_ = true;
};

}  // namespace lathe
