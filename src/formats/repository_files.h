#pragma once

#include <string>
#include <string_view>

#include "core/os/files.h"

// Checks on files and names that come out of someone else's repository.
namespace lathe {

// Whether `name` stays inside the folder it is joined to. Links are not followed: the hub cache is made of
// them.
bool stays_inside(std::string_view name);

// Throws InputError if `bytes` are the pointer file that a clone without Git LFS leaves.
void refuse_lfs_pointer(const Path& path, std::string_view bytes);

// False for a broken link and for a path that cannot be looked at.
bool is_present(const Path& path);

// Up to `count` bytes. Empty for anything but a regular file that can be read.
std::string read_start(const Path& path, size_t count);

}  // namespace lathe
