#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/os/files.h"

// The files that are mapped. If one is cut short, reading what is gone raises SIGBUS.
namespace lathe {

void track_mapping(std::string_view bytes, const Path& path, uint64_t inode);
void forget_mapping(std::string_view bytes);

// For a program, not a library: from now on such a SIGBUS ends the process with a message and status 1, and a
// write past `ulimit -f` fails like any other, instead of raising SIGXFSZ.
void report_file_signals();

// From the first call on, such reads give zeros instead, so that the caller can save its work. It must call
// this again before it keeps anything made of what it has read. Returns the message for a file that was cut.
std::optional<std::string> cut_file_message();

}  // namespace lathe
