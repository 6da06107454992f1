#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace lathe {

// Runs `command` in /bin/sh with `input` as its stdin, and returns its stdout. It shares this process's
// stderr. Throws Error if it fails or prints more than `most_bytes`. `poll` is called every few milliseconds;
// if that throws, the command and its children are killed.
std::string run_in_shell(const std::string& command, std::string_view input, size_t most_bytes,
                         const std::function<void()>& poll);

}  // namespace lathe
