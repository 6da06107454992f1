#pragma once

#include <atomic>
#include <ctime>
#include <memory>
#include <mutex>

#include "server/access.h"
#include "server/request_log.h"
#include "server/requests/completion.h"
#include "server/shared_generator.h"

namespace lathe::server {

// The OpenAI API over a shared generator. Threads share one.
class Routes {
 public:
  // `seed` decides those of calls that bring none.
  Routes(SharedGenerator& generator, Catalog catalog, Access access, uint64_t seed, bool logs)
      : generator_(generator),
        catalog_(std::move(catalog)),
        access_(std::move(access)),
        seed_(seed),
        logs_(logs) {}

  bool wants_body(const HttpCall& call) const { return access_.admits(call); }
  // Every failure becomes an answer.
  HttpAnswer answer(const HttpCall& call);

 private:
  HttpAnswer route(const HttpCall& call, const std::shared_ptr<LogLine>& log);
  HttpAnswer complete(const HttpCall& call, Api api, const std::shared_ptr<LogLine>& log);
  // Reading a large body takes many times its size, so such calls do it one at a time.
  std::unique_lock<std::mutex> turn_to_read(const HttpCall& call);

  SharedGenerator& generator_;
  const Catalog catalog_;
  const Access access_;
  const uint64_t seed_;
  const bool logs_;
  const int64_t started_ = std::time(nullptr);
  std::atomic<uint64_t> completions_ = 0;
  std::mutex large_body_;
};

}  // namespace lathe::server
