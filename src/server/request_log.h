#pragma once

#include <string>

#include "core/progress.h"
#include "server/http.h"

namespace lathe::server {

// One call's line in the request log, which goes to stderr when this is destroyed. It holds no prompt, answer
// or key.
class LogLine {
 public:
  LogLine(const HttpCall& call, bool is_wanted);
  LogLine(const LogLine&) = delete;
  LogLine& operator=(const LogLine&) = delete;
  ~LogLine();

  int status = 200;
  std::string detail;

 private:
  std::string call_;  // empty if the line is not wanted
  Stopwatch clock_;
};

}  // namespace lathe::server
