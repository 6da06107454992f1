#include "generate/jobs/chat_history.h"

#include "core/error.h"
#include "core/json.h"
#include "core/progress.h"
#include "data/examples/prompts.h"
#include "text/utf8.h"

namespace lathe {

std::vector<TokenId> ChatHistory::prompt_for(size_t first_turn, const std::string& message) const {
  Json messages = Json::array();
  const auto add = [&](const char* role, const std::string& content) {
    messages.push_back({{"role", role}, {"content", content}});
  };
  for (size_t i = first_turn; i < turns_.size(); ++i) {
    add("user", turns_[i].user);
    add("assistant", turns_[i].assistant);
  }
  add("user", message);
  return encode_chat(messages, text_);
}

bool ChatHistory::respond(const std::string& message, const std::function<void(std::string_view)>& on_text,
                          const std::function<bool()>& should_stop) {
  if (find_invalid_utf8(message))
    fail_input("the message is not valid UTF-8. Check the terminal's encoding.");
  const int64_t most_prompt_tokens = context_ - std::min(sampling_.max_new_tokens, context_ / 4);
  size_t first = 0;
  std::vector<TokenId> prompt = prompt_for(first, message);
  while (std::ssize(prompt) > most_prompt_tokens && first < turns_.size())
    prompt = prompt_for(++first, message);

  std::string answer;
  const RequestId request = generator_.submit(
      {std::move(prompt), answers_++, 1, sampling_, true, [&](const Sample&, std::string_view chunk) {
         answer += chunk;
         on_text(chunk);
       }});
  if (first > 0)
    note(fmt::format("(the context is full: forgetting the oldest {})",
                     first == 1 ? "turn" : fmt::format("{} turns", first)));
  bool is_stopped = false;
  while (!is_stopped && generator_.step()) is_stopped = should_stop();
  if (is_stopped) generator_.cancel(request);
  if (is_stopped && answer.empty()) return false;
  turns_.erase(turns_.begin(), turns_.begin() + static_cast<ptrdiff_t>(first));
  turns_.push_back({message, answer});
  return !is_stopped;
}

}  // namespace lathe
