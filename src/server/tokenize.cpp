#include "server/tokenize.h"

#include <algorithm>

#include "server/replies/log_probs.h"
#include "server/requests/chat_prompt.h"
#include "server/requests/prompt_limit.h"
#include "text/tokenizer/plain_text.h"

namespace lathe::server {
namespace {

// Clients count tokens to learn how much to cut, so this is more than the context.
int64_t most_tokens(const Catalog& catalog) { return std::max<int64_t>(2 * catalog.context, 1 << 18); }

[[noreturn]] void refuse_too_many(const Parameters& p, const std::string& name, const Catalog& catalog) {
  p.refuse(name, fmt::format("expected up to {} tokens. Send it in parts.", most_tokens(catalog)));
}

std::vector<TokenId> tokens_of(Parameters& p, const std::string& body, const TextFormat& format) {
  if (p.find("messages")) return read_chat_prompt(p, body).encode(p, format);
  p.require("prompt");
  const std::string text = *p.text("prompt");
  return (p.flag("add_special_tokens", true) ? encode_opening(*format.tokenizer, text)
                                             : format.tokenizer->encode(text, false))
      .ids;
}

}  // namespace

std::string answer_tokenize(const std::string& body, const Catalog& catalog) {
  const Json json = parse_body(body);
  Parameters p(json);
  const TextFormat& format = catalog.served[read_adapter(p, catalog)].model->text;
  std::vector<TokenId> ids;
  try {
    ids = tokens_of(p, body, with_limit(format, {most_tokens(catalog)}));
  } catch (const ApiError& error) {
    if (error.code != "context_length_exceeded") throw;
    refuse_too_many(p, p.find("messages") ? "messages" : "prompt", catalog);
  }
  if (p.find("messages")) p.allow_only("add_special_tokens", false);  // the template writes them
  Json strings;
  if (p.flag("return_token_strs")) {
    strings = Json::array();
    for (const TokenId id : ids) strings.push_back(spelling(format.tokenizer->token_bytes(id, false)));
  }
  p.refuse_the_rest();
  return to_line(
      {{"count", ids.size()}, {"max_model_len", catalog.context}, {"tokens", ids}, {"token_strs", strings}});
}

std::string answer_detokenize(const std::string& body, const Catalog& catalog) {
  const Json json = parse_body(body);
  Parameters p(json);
  const Model& model = *catalog.served[read_adapter(p, catalog)].model;
  const std::vector<TokenId> ids = read_ids(p, "tokens", p.require("tokens"), model);
  if (std::ssize(ids) > most_tokens(catalog)) refuse_too_many(p, "tokens", catalog);
  p.refuse_the_rest();
  return to_line({{"prompt", model.text.tokenizer->decode(ids)}});
}

}  // namespace lathe::server
