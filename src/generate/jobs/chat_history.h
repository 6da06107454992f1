#pragma once

#include <functional>
#include <string>
#include <vector>

#include "generate/generator.h"

namespace lathe {

// A chat's history. Each turn renders all of it again, and prefix caching spares the work on earlier turns.
class ChatHistory {
 public:
  ChatHistory(Generator& generator, const TextFormat& text, Sampling sampling, int64_t context)
      : generator_(generator), text_(text), sampling_(std::move(sampling)), context_(context) {}

  // Streams the answer. The oldest turns are forgotten when the context runs short. If this throws, nothing
  // changed. False if `should_stop` cut the answer short; what was streamed of it stays in the history.
  bool respond(const std::string& message, const std::function<void(std::string_view)>& on_text,
               const std::function<bool()>& should_stop);
  void reset() { turns_.clear(); }

 private:
  struct Turn {
    std::string user, assistant;
  };

  std::vector<TokenId> prompt_for(size_t first_turn, const std::string& message) const;

  Generator& generator_;
  const TextFormat& text_;
  Sampling sampling_;
  int64_t context_;
  std::vector<Turn> turns_;
  int64_t answers_ = 0;
};

}  // namespace lathe
