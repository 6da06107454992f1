#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/json_fwd.h"
#include "server/completion.h"
#include "server/shared_generator.h"

// The JSON that the server sends.
namespace lathe::server {

std::string error_body(const ApiError& error);
std::string model_body(const Catalog& catalog, int32_t adapter, int64_t created);
std::string models_body(const Catalog& catalog, int64_t created);

// One server-sent event.
std::string as_event(std::string_view data);

// The answer to one completion: whole(), or else chunks() as events come and then closing().
class Reply {
 public:
  Reply(Completion completion, const Tokenizer& tokenizer, uint64_t id);

  const Completion& completion() const { return completion_; }

  std::string whole(std::span<const Event> events);
  std::string chunks(std::span<const Event> events);
  std::string closing() const;

 private:
  // What has been sent of a choice.
  struct Sent {
    int64_t tokens = 0;
    int64_t characters = 0;
  };

  const Request& request_of(int64_t choice) const;
  Json envelope(Json choices) const;
  Json usage() const;
  Json log_probs(std::span<const Event* const> events);
  Json choice(int64_t index, std::span<const Event* const> events);

  Completion completion_;
  const Tokenizer& tokenizer_;
  std::string id_;
  int64_t created_;
  std::vector<Sent> sent_;
};

}  // namespace lathe::server
