#include "server/requests/completion.h"

#include <algorithm>

#include "chat/output/format.h"
#include "data/examples/prompts.h"
#include "server/requests/chat_prompt.h"
#include "server/requests/output_parameters.h"
#include "server/requests/prompt_limit.h"
#include "server/requests/responses.h"
#include "server/requests/sampling_parameters.h"

namespace lathe::server {
namespace {

constexpr int64_t kMaxChoices = 1024, kMaxTopLogprobs = 20;
constexpr size_t kMaxConstraintBytes = 8 << 20;
// An answer that is not streamed is held whole, at up to 600 bytes for each token or top logprob.
constexpr int64_t kMaxHeldEntries = 1 << 20;

// Returns whether log-probabilities are wanted.
bool read_log_probs(Parameters& p, bool chat, Sampling& sampling) {
  const auto count = p.number<int64_t>(chat ? "top_logprobs" : "logprobs", 0, kMaxTopLogprobs);
  const bool wanted = chat ? p.flag("logprobs") : count.has_value();
  sampling.top_logprobs = count.value_or(0);
  if (!wanted && sampling.top_logprobs > 0) p.refuse("top_logprobs", "set logprobs to true as well.");

  if (sampling.log_probs != LogProbKind::raw && sampling.top_logprobs > 0)
    p.refuse("logprobs_kind", "top logprobs are reported for raw only.", "unsupported_value");
  return wanted;
}

ChatPrompt read_chat(Parameters& p, const std::string& body, const TextFormat& text) {
  p.allow_only("modalities", Json::array({"text"}));
  if (const Json* functions = p.find("functions"); functions && !functions->empty())
    p.refuse("functions", "this is the deprecated form of tools. Send tools instead.", "unsupported_value");
  if (const Json* call = p.find("function_call"); call && *call != "none" && *call != "auto")
    p.refuse("function_call", "this is the deprecated form of tool_choice. Send that.", "unsupported_value");
  p.text("verbosity");  // which only OpenAI's own models read
  ChatPrompt prompt = read_chat_prompt(p, body);
  prompt.set_reasoning_effort(p.text("reasoning_effort"), text);
  return prompt;
}

void add_prompt(Completion& completion, Request request, std::vector<TokenId> prompt,
                const PromptLimit& limit) {
  if (prompt.empty()) {
    throw ApiError(400, limit.parameter + ": this is empty. Give the model at least one token to continue.",
                   "invalid_value", limit.parameter);
  }
  int64_t& most = request.sampling.max_new_tokens;
  if (std::ssize(prompt) + (most > 0) > limit.tokens) throw limit.exceeded(std::to_string(prompt.size()));
  most = std::min(most, limit.tokens - std::ssize(prompt));
  request.prompt = std::move(prompt);
  request.index = std::ssize(completion.requests);
  completion.requests.push_back(std::move(request));
}

void add_chat(Parameters& p, ChatPrompt prompt, Request request, int64_t context, Completion& completion) {
  const TextFormat& text = request.model->text;
  read_tool_choice(p, prompt.tools, request.sampling.constraint);
  request.starts_text = text.chat && !prompt.continues;
  // Without tools, no calls are looked for, so their markers would end up in the content.
  request.shown_special_tokens =
      OutputFormat::of(text)->markers(*text.tokenizer, request.sampling.constraint.tools != nullptr);
  const PromptLimit limit{context, prompt.parameter};
  add_prompt(completion, std::move(request), prompt.encode(p, with_limit(text, limit)), limit);
}

size_t bytes_of(const ConstraintOptions& constraint) {
  size_t bytes = constraint.json_schema.size() + (constraint.regex ? constraint.regex->size() : 0);
  for (const std::string& choice : constraint.choices) bytes += sizeof(std::string) + choice.size();
  return bytes;
}

// A text or a list of ids, or a list of either.
void add_texts(Parameters& p, Request request, int64_t context, Completion& completion) {
  p.allow_only("suffix", "");
  const bool echo = p.flag("echo");
  request.score_prompt = echo && completion.log_probs;
  if (request.score_prompt && request.sampling.log_probs != LogProbKind::raw)
    p.refuse("logprobs_kind", "a prompt's log-probabilities are reported for raw only.", "unsupported_value");
  const Json& given = p.require("prompt");
  const bool is_list = given.is_array() && !given.empty() && !given.front().is_number();
  const size_t count = is_list ? given.size() : 1;
  if (static_cast<int64_t>(count) * request.samples > kMaxChoices)
    p.refuse("n", fmt::format("n times the number of prompts may be {} at most.", kMaxChoices));
  // Each prompt's request has its own copy.
  if (count * bytes_of(request.sampling.constraint) > kMaxConstraintBytes) {
    p.refuse("prompt", fmt::format("the constraint's size times the number of prompts may be {} MiB at most. "
                                   "Send fewer prompts at a time.",
                                   kMaxConstraintBytes >> 20));
  }
  const PromptLimit limit{context, "prompt"};
  const TextFormat plain = with_limit({request.model->text.tokenizer}, limit);
  for (size_t i = 0; i < count; ++i) {
    const Json& prompt = is_list ? given[i] : given;
    add_prompt(completion, request,
               prompt.is_string() ? encode_prompt(prompt.get_ref<const std::string&>(), plain)
                                  : read_ids(p, "prompt", prompt, *request.model),
               limit);
    if (!echo) continue;
    completion.echoes.push_back(prompt.is_string()
                                    ? prompt.get<std::string>()
                                    : plain.tokenizer->decode(completion.requests.back().prompt));
  }
}

void check_answer_size(const Parameters& p, const Completion& completion) {
  int64_t echoed = 0, sampled = 0;
  for (const Request& request : completion.requests) {
    const int64_t width = request.samples * (1 + request.sampling.top_logprobs);
    echoed += request.score_prompt ? width * std::ssize(request.prompt) : 0;
    sampled += completion.stream ? 0 : width * request.sampling.max_new_tokens;
  }
  if (echoed + sampled <= kMaxHeldEntries) return;
  const bool is_echo = echoed > kMaxHeldEntries;
  p.refuse(is_echo ? "echo" : "max_tokens",
           fmt::format("this answer could hold {} tokens and top logprobs, and {} is the most. {}",
                       echoed + sampled, kMaxHeldEntries,
                       is_echo ? "Send fewer prompts at a time." : "Lower it, or stream."));
}

}  // namespace

Completion read_completion(const std::string& body, Api api, const Catalog& catalog, uint64_t seed) {
  const Json json = parse_body(body);
  Parameters p(json);
  const int32_t adapter = read_adapter(p, catalog);
  const ServedModel& served = catalog.served[adapter];
  Completion completion{api, p.text("model").value_or(served.name)};
  Request request{.sampling = {.seed = seed}, .adapter = adapter, .model = served.model};
  read_sampling(p, api, request);
  completion.stream = p.flag("stream");
  if (auto options = p.object("stream_options")) completion.stream_usage = options->flag("include_usage");
  if (api != Api::responses) {
    completion.log_probs = read_log_probs(p, api == Api::chat, request.sampling);
    completion.token_ids = p.flag("return_token_ids");
  }
  if (api == Api::text) {
    add_texts(p, std::move(request), catalog.context, completion);
  } else {
    ChatPrompt prompt = api == Api::chat ? read_chat(p, body, served.model->text)
                                         : read_response_input(p, body, request, completion.settings);
    add_chat(p, std::move(prompt), std::move(request), catalog.context, completion);
  }
  p.ignore({"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
            "prompt_cache_retention", "parallel_tool_calls", "prediction"});
  p.refuse_the_rest();
  check_answer_size(p, completion);
  return completion;
}

}  // namespace lathe::server
