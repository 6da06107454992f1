#pragma once

#include "core/os/publish.h"

// A model or an adapter as a group of files that is replaced whole.
namespace lathe {

FileGroup result_files(const Path& folder, bool adapter);

// publish(), with a line that says so if it replaces an earlier result.
void publish_result(const FileGroup& files, const std::function<void(const Path& folder)>& write);

}  // namespace lathe
