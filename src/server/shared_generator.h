#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>

#include "generate/generator.h"
#include "server/api_error.h"
#include "server/metrics.h"

namespace lathe::server {

// One token of one sample.
struct Event {
  int64_t choice = 0;  // samples are numbered through a call's requests
  std::shared_ptr<const PromptResult> prompt;
  std::optional<TokenId> token;  // none if the sample ends without any
  float log_prob = 0;
  std::vector<TopLogprob> top_logprobs;
  std::string text;  // that the token completed
  Finish finish = Finish::running;
  std::optional<TokenId> stop_token;
  std::optional<std::string> stop_string;
};

// Shares a generator among threads. Only the one in run() touches it, and so the device.
class SharedGenerator {
  struct PendingRequest;

 public:
  // A request in the queue. Destroying it cancels what is unfinished.
  class RequestHandle {
   public:
    // Throws ApiError if the queue is full or the server is stopping. The requests have one sample count.
    RequestHandle(SharedGenerator& generator, std::vector<Request> requests, bool streamed);
    RequestHandle(const RequestHandle&) = delete;
    RequestHandle& operator=(const RequestHandle&) = delete;
    ~RequestHandle();

    // Waits for the next events or, unless streamed, for all. Empty after the last. Throws ApiError if
    // sampling failed or `is_gone` comes true.
    std::vector<Event> take(const std::function<bool()>& is_gone);

   private:
    SharedGenerator& owner_;
    std::shared_ptr<PendingRequest> pending_;
  };

  SharedGenerator(Generator& generator, int64_t most_requests)
      : generator_(generator), most_requests_(most_requests) {}

  // Samples until `should_stop`. Then it takes no more, and fails what has not ended after `grace` seconds.
  void run(const std::function<bool()>& should_stop, double grace);

  bool is_stopping();
  void count_answer(int status);
  std::string metrics();

 private:
  // These need the lock.
  void submit(PendingRequest& pending);
  void publish(PendingRequest& pending);
  void end(PendingRequest& pending, std::optional<ApiError> failure);
  void poll_requests();

  Generator& generator_;
  const int64_t most_requests_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::shared_ptr<PendingRequest>> requests_;
  bool stopping_ = false;
  Metrics metrics_;
};

}  // namespace lathe::server
