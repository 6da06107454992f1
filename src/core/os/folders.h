#pragma once

#include "core/os/files.h"

namespace lathe {

// How the name of an AtomicFile ends until it is committed.
constexpr std::string_view kUnfinishedEnding = ".partial";

// Removes what killed processes left of their AtomicFiles. Nobody may be writing to the folder.
void remove_unfinished_files(const Path& folder);

// False if either does not exist.
bool is_same_folder(const Path& a, const Path& b);

// Makes the folder's list of names survive a power cut.
void sync_folder(const Path& folder);

// Keeps other holders out of a folder until it is destroyed or the process ends. Where the file system has no
// locks, everyone holds it.
class FolderLock {
 public:
  // Waits up to `seconds` for its turn.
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
