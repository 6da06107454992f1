#pragma once

#include <exception>
#include <string>

#include "core/error.h"

namespace lathe::server {

// A refusal or a failure, with the parts of OpenAI's error object.
struct ApiError : Error {
  ApiError(int status, const std::string& message, std::string code = {}, std::string param = {})
      : Error(message), status(status), code(std::move(code)), param(std::move(param)) {}

  int status;
  std::string code, param;  // may be empty
};

constexpr int kClientClosed = 499;  // as in nginx's logs

inline ApiError shutting_down() { return {503, "the server is shutting down.", "shutting_down"}; }

// Bad input is the client's fault. Anything else is the server's, and is printed as a warning too.
ApiError as_api_error(const std::exception_ptr& thrown);

}  // namespace lathe::server
