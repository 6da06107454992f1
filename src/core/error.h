#pragma once

#include <fmt/format.h>

#include <utility>

#include "lathe/error.h"

namespace lathe {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

// For errors that the user can fix. Say where (file and line), the cause and the remedy.
template <class... Args>
[[noreturn]] void fail_input(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace lathe
