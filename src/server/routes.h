#pragma once

#include <atomic>
#include <ctime>

#include "server/completion.h"
#include "server/http.h"
#include "server/shared_generator.h"

namespace lathe::server {

// The OpenAI API over a shared generator. Threads share one.
class Routes {
 public:
  // An empty `api_key` lets everyone in. `seed` decides those of calls that bring none.
  Routes(SharedGenerator& generator, Catalog catalog, std::string api_key, uint64_t seed)
      : generator_(generator), catalog_(std::move(catalog)), api_key_(std::move(api_key)), seed_(seed) {}

  // Every failure becomes an answer.
  HttpAnswer answer(const HttpCall& call);

 private:
  void check_key(const HttpCall& call) const;
  HttpAnswer route(const HttpCall& call);
  HttpAnswer complete(const HttpCall& call, bool chat);

  SharedGenerator& generator_;
  const Catalog catalog_;
  const std::string api_key_;
  const uint64_t seed_;
  const int64_t started_ = std::time(nullptr);
  std::atomic<uint64_t> completions_ = 0;
};

}  // namespace lathe::server
