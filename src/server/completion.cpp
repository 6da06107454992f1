#include "server/completion.h"

#include <algorithm>

#include "core/json_numbers.h"
#include "data/examples/prompts.h"
#include "server/parameters.h"
#include "server/sampling_parameters.h"

namespace lathe::server {
namespace {

constexpr int64_t kMaxChoices = 1024, kMaxTopLogprobs = 20;
constexpr int64_t kMaxKeys = 20000;
// An answer that is not streamed is held whole, at up to 600 bytes for each token or top logprob.
constexpr int64_t kMaxHeldEntries = 1 << 20;

int64_t count_keys(const Json& value) {
  if (!value.is_structured()) return 0;
  int64_t keys = value.is_object() ? std::ssize(value) : 0;
  for (const Json& item : value) keys += count_keys(item);
  return keys;
}

Json parse_body(const std::string& body) {
  Json json = parse_json(body, "the body");
  if (!json.is_object()) fail_input("the body is of type {}. Send a JSON object.", json.type_name());
  int64_t keys = count_keys(json);
  if (const auto tools = json.find("tools"); tools != json.end() && tools->is_string())
    keys += count_keys(parse_json_or_null(tools->get_ref<const std::string&>()));
  if (keys > kMaxKeys) fail_input("the body has more than {} keys. Send fewer messages or tools.", kMaxKeys);
  return json;
}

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

void read_streaming(Parameters& p, Completion& completion) {
  completion.stream = p.flag("stream");
  const Json* given = p.find("stream_options");
  if (given == nullptr) return;
  if (!given->is_object()) p.refuse("stream_options", "expected an object.");
  completion.stream_usage = Parameters(*given, "stream_options.").flag("include_usage");
}

// `written` is the body again, with the digits of its numbers, as training reads them from a file.
std::vector<TokenId> read_chat(Parameters& p, const Json& written, const TextFormat& text) {
  p.allow_only("response_format", {{"type", "text"}});
  p.allow_only("modalities", Json::array({"text"}));
  const Json &messages = p.require("messages"), *tools = p.find("tools"), *choice = p.find("tool_choice");
  if (!messages.is_array() || messages.empty())
    p.refuse("messages", "expected a list of at least one message.");
  if (choice && *choice != "auto" && *choice != "none")
    p.refuse("tool_choice", "Lathe supports only \"auto\" and \"none\".", "unsupported_value");
  const Json* kwargs = p.find("chat_template_kwargs");
  if (kwargs && !kwargs->is_object()) p.refuse("chat_template_kwargs", "expected an object.");
  try {
    return encode_chat(written["messages"],
                       tools && !(choice && *choice == "none") ? written["tools"] : Json(),
                       kwargs ? written["chat_template_kwargs"] : Json(), text);
  } catch (const InputError& error) {
    throw ApiError(400, error.what(), "invalid_value", "messages");
  }
}

// A text or a list of ids, or a list of either.
std::vector<std::vector<TokenId>> read_texts(Parameters& p, const Model& model, Completion& completion) {
  p.allow_only("suffix", "");
  p.allow_only("best_of", 1);
  const bool echo = p.flag("echo");
  if (echo && completion.log_probs)
    p.refuse("echo", "a prompt's own log-probabilities come from lathe score.", "unsupported_value");
  const Json& given = p.require("prompt");
  const Json prompts =
      given.is_array() && !given.empty() && !given.front().is_number() ? given : Json::array({given});
  TextFormat plain = model.text;
  plain.chat.reset();
  plain.system.clear();
  const int64_t vocabulary = model.architecture.vocabulary();
  std::vector<std::vector<TokenId>> all;
  for (const Json& prompt : prompts) {
    if (std::ssize(all) == kMaxChoices)
      p.refuse("prompt", fmt::format("expected up to {} prompts.", kMaxChoices));
    std::vector<TokenId>& ids = all.emplace_back();
    if (prompt.is_string()) {
      ids = encode_prompt(prompt.get<std::string>(), plain);
    } else {
      const auto is_id = [&](const Json& id) {
        return id.is_number_unsigned() && id.get<uint64_t>() < static_cast<uint64_t>(vocabulary);
      };
      if (!prompt.is_array() || !std::all_of(prompt.begin(), prompt.end(), is_id))
        p.refuse("prompt", fmt::format("expected a text or a list of ids from 0 to {}.", vocabulary - 1));
      ids = prompt.get<std::vector<TokenId>>();
    }
    if (echo)
      completion.echoes.push_back(prompt.is_string() ? prompt.get<std::string>()
                                                     : plain.tokenizer->decode(ids));
  }
  return all;
}

}  // namespace

int32_t Catalog::adapter_named(const std::string& name) const {
  for (const auto field : {&ServedModel::name, &ServedModel::source}) {
    for (int32_t i = 0; i < std::ssize(served); ++i) {
      if (served[i].*field == name) return i;
    }
  }
  std::string names;
  for (const ServedModel& one : served) names += (names.empty() ? "" : ", ") + one.name;
  throw ApiError(404, fmt::format("there is no model {:.200}. This server has {}.", name, names),
                 "model_not_found", "model");
}

Completion read_completion(const std::string& body, bool chat, const Catalog& catalog, uint64_t seed) {
  const Json json = parse_body(body);
  Parameters p(json);
  if (catalog.served.size() > 1) p.require("model");
  Completion completion{chat, p.text("model").value_or(catalog.served.front().name)};
  const int32_t adapter = catalog.adapter_named(completion.model);
  const Model& model = *catalog.served[adapter].model;
  const TextFormat& text = model.text;
  Request request{
      .sampling = {.seed = seed}, .starts_text = chat && text.chat, .adapter = adapter, .model = &model};
  read_sampling(p, chat, request.samples, request.sampling);
  completion.log_probs = read_log_probs(p, chat, request.sampling);
  completion.token_ids = p.flag("return_token_ids");
  read_streaming(p, completion);
  const auto prompts = chat ? std::vector(1, read_chat(p, parse_json_keeping_digits(body, "the body"), text))
                            : read_texts(p, model, completion);
  p.allow_only("logit_bias", Json::object());
  // These change no token.
  for (const char* name : {"user", "metadata", "store", "service_tier", "safety_identifier",
                           "prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls", "prediction"})
    p.find(name);
  p.refuse_the_rest();

  if (std::ssize(prompts) * request.samples > kMaxChoices)
    p.refuse("n", fmt::format("n times the number of prompts may be {} at most.", kMaxChoices));
  int64_t entries = 0;
  const char* source = chat ? "messages" : "prompt";
  for (const std::vector<TokenId>& prompt : prompts) {
    if (prompt.empty()) p.refuse(source, "this is empty. Give the model at least one token to continue.");
    if (std::ssize(prompt) >= catalog.context) {
      p.refuse(source,
               fmt::format("this takes {} tokens, and the context holds {} with the answer. Shorten it.",
                           prompt.size(), catalog.context),
               "context_length_exceeded");
    }
    Request& added = completion.requests.emplace_back(request);
    added.prompt = prompt;
    added.sampling.max_new_tokens =
        std::min(added.sampling.max_new_tokens, catalog.context - std::ssize(prompt));
    entries += added.samples * added.sampling.max_new_tokens * (1 + added.sampling.top_logprobs);
    ++request.index;
  }
  if (!completion.stream && entries > kMaxHeldEntries) {
    p.refuse(
        "max_tokens",
        fmt::format(
            "this answer could hold {} tokens and top logprobs, and {} is the most. Lower it, or stream.",
            entries, kMaxHeldEntries));
  }
  return completion;
}

}  // namespace lathe::server
