#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "lathe/error.h"

namespace lathe {

// The message of the error that `write` throws, or nothing. For work that may be tried again or done without.
inline std::string fault_of(const std::function<void()>& write) {
  try {
    write();
    return "";
  } catch (const Error& error) {
    return error.what();
  } catch (const std::filesystem::filesystem_error& error) {
    return error.what();
  }
}

}  // namespace lathe
