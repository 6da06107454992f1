#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/os/files.h"

namespace lathe {

// Files that only make sense together, such as weights and their config, in a folder that may hold others.
struct FileGroup {
  Path folder;
  std::string tag;  // names the hidden files that publishing uses
  // Those that the group may have, and that publishing replaces or removes. Nothing loads without the first.
  std::vector<Path> names;
};

// Calls `write` on an empty folder, and puts what it wrote in the group's place. Whenever that fails or the
// process is killed, any reader finds all the old files or all the new ones. On a file system without links,
// the first file is instead absent while the others move.
void publish(const FileGroup& group, const std::function<void(const Path& folder)>& write);

// Whether publish() put new files in place but never returned, so that its command may be repeated.
bool is_half_published(const FileGroup& group);

// Tidies up after a publish() that was killed, keeping the files that readers find. Nobody may be publishing.
void finish_publishing(const FileGroup& group);

}  // namespace lathe
