#include "server/requests/prompt_limit.h"

#include <utility>

#include "text/utf8.h"

namespace lathe::server {
namespace {

class LimitedTokenizer final : public Tokenizer {
 public:
  LimitedTokenizer(std::shared_ptr<const Tokenizer> inner, PromptLimit limit)
      : inner_(std::move(inner)), limit_(std::move(limit)) {}

  Encoding encode(std::string_view text, bool add_special) const override {
    // Few texts that fit have more bytes than this for each token, so most are tokenized only once.
    constexpr size_t kBytesPerToken = 8;
    for (size_t size = kBytesPerToken * (limit_.tokens + 64); size < text.size(); size *= 2) {
      const std::string_view start = text.substr(0, size - incomplete_utf8_tail(text.substr(0, size)));
      // The cut changes the last few tokens, so only a count well past the limit decides.
      if (std::ssize(inner_->encode(start, false).ids) > limit_.tokens + limit_.tokens / 4 + 64)
        throw limit_.exceeded(fmt::format("more than {}", limit_.tokens));
    }
    return inner_->encode(text, add_special);
  }

  std::string token_bytes(TokenId id, bool starts_text) const override {
    return inner_->token_bytes(id, starts_text);
  }
  std::optional<TokenId> find(std::string_view token) const override { return inner_->find(token); }
  bool is_special(TokenId id) const override { return inner_->is_special(id); }
  int64_t size() const override { return inner_->size(); }
  std::optional<TokenId> bos() const override { return inner_->bos(); }
  std::optional<TokenId> eos() const override { return inner_->eos(); }
  const FileSet& files() const override { return inner_->files(); }

 private:
  std::shared_ptr<const Tokenizer> inner_;
  PromptLimit limit_;
};

}  // namespace

ApiError PromptLimit::exceeded(const std::string& count) const {
  return {400,
          fmt::format("{}: this takes {} tokens, and the context holds {} with the answer. Shorten it.",
                      parameter, count, tokens),
          "context_length_exceeded", parameter};
}

TextFormat with_limit(TextFormat format, PromptLimit limit) {
  format.tokenizer = std::make_shared<LimitedTokenizer>(std::move(format.tokenizer), std::move(limit));
  return format;
}

}  // namespace lathe::server
