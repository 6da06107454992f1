#pragma once

#include "core/os/publish.h"

// A model or an adapter as a group of files that is replaced whole.
namespace lathe {

FileGroup result_files(const Path& folder, bool adapter);

// FOLDER/set-aside-N, for what has to make way and may still be wanted.
Path set_aside_folder(const Path& folder, int number);

// Names the files beside the weights that the new result in `staging` would remove or change. A user may have
// put them there, so without `overwrite` they are copied to a set-aside folder.
void account_for_displaced_files(const FileGroup& files, const Path& staging, bool overwrite);

// publish(), with lines that say what it replaces.
void publish_result(const FileGroup& files, const std::function<void(const Path& folder)>& write,
                    bool overwrite = true);

}  // namespace lathe
