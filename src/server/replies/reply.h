#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "chat/output/parser.h"
#include "server/requests/completion.h"
#include "server/shared_generator.h"

namespace lathe::server {

// In tokens.
struct Usage {
  int64_t prompt = 0, cached = 0, sampled = 0;
  int64_t reasoning = 0;  // of those sampled
};

// The answer to one completion: whole(), or else chunks() as events come and then closing() or failure().
class Reply {
 public:
  Reply(Completion completion, uint64_t id);
  Reply(const Reply&) = delete;
  Reply& operator=(const Reply&) = delete;
  virtual ~Reply() = default;

  const Completion& completion() const { return completion_; }
  const Usage& usage() const { return usage_; }
  std::string name() const;

  virtual std::string whole(std::span<const Event> events) = 0;
  virtual std::string chunks(std::span<const Event> events) = 0;
  virtual std::string closing() = 0;
  virtual std::string failure(const ApiError& error) = 0;

 protected:
  const Request& request_of(int64_t choice) const;
  // Counts the event, and returns the content, reasoning and calls that it completes.
  ParsedOutput read(const Event& event);
  // Nine letters and digits, which is all that Mistral's templates take.
  std::string new_id();

  const int64_t created_;

 private:
  const Completion completion_;
  const uint64_t id_;
  uint64_t ids_given_ = 0;
  Usage usage_;
  std::vector<bool> is_begun_;         // by prompt
  std::vector<OutputParser> parsers_;  // by choice; none for /v1/completions
  std::vector<int64_t> uncounted_;     // by choice: tokens whose text the parser still holds
};

// For /v1/completions and /v1/chat/completions.
std::unique_ptr<Reply> make_completion_reply(Completion completion, uint64_t id);
// For /v1/responses.
std::unique_ptr<Reply> make_response_reply(Completion completion, uint64_t id);

}  // namespace lathe::server
