#include "generate/constraint/constraint.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "chat/output/tool_use.h"
#include "core/error.h"
#include "generate/constraint/compiled_grammar.h"

namespace lathe {

struct Constraint::Rules {
  std::vector<TokenBias> biases;
  std::vector<TokenId> stop_tokens;
  int64_t min_tokens = 0;
  grammar::PendingGrammar grammar;  // not valid if there is none

  const grammar::CompiledGrammar& compiled() const { return *grammar.get(); }
};

namespace {

// A reasoning model thinks freely first, unless its prompt has closed the thought.
grammar::Thought thought_after(std::span<const TokenId> prompt, const TextFormat& text, bool starts_text) {
  constexpr size_t kTail = 64;  // holds any marker, even as bytes
  const std::string tail = text.tokenizer->decode(prompt.last(std::min(prompt.size(), kTail)));
  const std::shared_ptr<const OutputFormat> format = OutputFormat::of(text);
  if (format->opens_thought(tail)) return grammar::Thought::open;
  const bool may_think = starts_text && format->has_thoughts && !format->closes_thought(tail);
  return may_think ? grammar::Thought::optional : grammar::Thought::none;
}

void check_biases(std::span<const TokenBias> biases, int64_t vocabulary) {
  if (std::ssize(biases) > kMaxTokenBiases)
    fail_input("logit_bias has {} tokens. Give at most {}.", biases.size(), kMaxTokenBiases);
  for (const TokenBias& entry : biases) {
    if (entry.token < 0 || entry.token >= vocabulary)
      fail_input("logit_bias names the token {}, but the model's ids are 0 to {}.", entry.token,
                 vocabulary - 1);
  }
}

}  // namespace

Constraint::Constraint(const Sampling& sampling, const Model& model, std::span<const TokenId> prompt,
                       bool starts_text, std::span<const TokenId> extra_stop_tokens) {
  const bool has_grammar = sampling.constraint.needs_grammar();
  if (!has_grammar && sampling.min_tokens == 0 && sampling.logit_bias.empty()) return;
  const int64_t vocabulary = model.architecture.vocabulary();
  check_biases(sampling.logit_bias, vocabulary);
  Rules rules{sampling.logit_bias, {extra_stop_tokens.begin(), extra_stop_tokens.end()}, sampling.min_tokens};
  if (!sampling.ignore_eos)
    rules.stop_tokens.insert(rules.stop_tokens.end(), model.stop_tokens.begin(), model.stop_tokens.end());
  std::erase_if(rules.stop_tokens, [&](TokenId token) { return token < 0 || token >= vocabulary; });
  if (has_grammar) {
    const TextFormat& text = model.required_text();
    const auto& tools = sampling.constraint.tools;
    if (!sampling.stop.empty() && (sampling.constraint.has_format() || tools->choice == ToolChoice::required))
      fail_input(
          "a stop string could cut a constrained answer short. Leave it out: the answer ends by itself.");
    if (rules.stop_tokens.empty()) {
      fail_input("a constrained answer ends with an EOS token, {}",
                 sampling.ignore_eos ? "so leave out ignore_eos." : "and this model has none.");
    }
    rules.grammar = grammar::compile_grammar(sampling.constraint, text, vocabulary,
                                             {thought_after(prompt, text, starts_text), starts_text});
  }
  rules_ = std::make_shared<const Rules>(std::move(rules));
}

Constraint& Constraint::operator=(const Constraint& other) {
  if (this == &other) return *this;
  rules_ = other.rules_;
  matcher_ = other.matcher_ ? other.matcher_->fork() : nullptr;
  steps_ = other.steps_;
  return *this;
}

bool Constraint::is_ready() const {
  if (!rules_ || !rules_->grammar.valid()) return true;
  if (rules_->grammar.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
  wait();
  return true;
}

void Constraint::wait() const {
  if (rules_ && rules_->grammar.valid()) rules_->grammar.get();
}

grammar::Matcher& Constraint::matcher() {
  if (!matcher_) matcher_ = rules_->compiled().start->fork();
  return *matcher_;
}

bool Constraint::is_complete() {
  if (matcher().is_complete()) return true;
  if (!rules_->compiled().has_terminator || !matcher().accept_text(std::string(1, grammar::kTerminator)))
    return false;
  const bool has_ended = matcher().is_complete();
  matcher().rollback(1);
  return has_ended;
}

bool Constraint::accept(TokenId token) {
  if (!rules_) return true;
  uint8_t steps = 0;
  if (rules_->grammar.valid()) {
    const grammar::CompiledGrammar& compiled = rules_->compiled();
    const std::vector<TokenId>& stops = rules_->stop_tokens;
    const bool is_stop = std::find(stops.begin(), stops.end(), token) != stops.end();
    // The grammar starts with the space that a first token loses. One that has none stands after it.
    if (steps_.empty() && !compiled.losing_space.empty() &&
        (is_stop || !grammar::has_token(compiled.losing_space, token)))
      steps += matcher().accept_text(" ");
    if (is_stop ? !is_complete()
                : !grammar::has_token(compiled.usable, token) || !matcher().accept_token(token)) {
      matcher().rollback(steps);
      return false;
    }
    steps += !is_stop;
  }
  steps_.push_back(steps);
  return true;
}

void Constraint::rollback(int64_t tokens) {
  if (!rules_ || tokens == 0) return;
  if (tokens < 0 || tokens > std::ssize(steps_)) fail("rollback: {} of {} tokens", tokens, steps_.size());
  if (matcher_) matcher_->rollback(std::accumulate(steps_.end() - tokens, steps_.end(), 0));
  steps_.erase(steps_.end() - tokens, steps_.end());
}

void Constraint::fill_from_grammar(std::span<uint32_t> mask) {
  const grammar::CompiledGrammar& compiled = rules_->compiled();
  const std::span<uint32_t> own = mask.first(compiled.usable.size());
  std::fill(mask.begin() + std::ssize(own), mask.end(), 0);
  matcher().fill(own);
  bool may_end = is_complete();
  if (steps_.empty() && !compiled.losing_space.empty()) {
    grammar::TokenSet after_space(own.size());
    matcher().accept_text(" ");
    matcher().fill(after_space);
    may_end = is_complete();
    matcher().rollback(1);
    for (size_t i = 0; i < own.size(); ++i)
      own[i] = (own[i] & compiled.losing_space[i]) | (after_space[i] & ~compiled.losing_space[i]);
  }
  for (size_t i = 0; i < own.size(); ++i) own[i] &= compiled.usable[i];
  for (const TokenId stop : rules_->stop_tokens) grammar::set_token(mask, stop, false);
  const bool can_go_on = std::any_of(own.begin(), own.end(), [](uint32_t word) { return word != 0; });
  if (!can_go_on && !may_end)
    fail_input("the constraint needs a character that none of the model's tokens can write. Loosen it.");
  // The grammar outranks min_tokens.
  if (!may_end || (can_go_on && std::ssize(steps_) < rules_->min_tokens)) return;
  for (const TokenId stop : rules_->stop_tokens) grammar::set_token(mask, stop, true);
}

bool Constraint::fill_mask(std::span<uint32_t> mask) {
  if (!rules_) return false;
  if (rules_->grammar.valid()) {
    fill_from_grammar(mask);
    return true;
  }
  if (std::ssize(steps_) >= rules_->min_tokens) return false;
  std::fill(mask.begin(), mask.end(), ~0u);
  for (const TokenId stop : rules_->stop_tokens) grammar::set_token(mask, stop, false);
  return true;
}

std::span<const TokenBias> Constraint::biases() const {
  return rules_ ? std::span(rules_->biases) : std::span<const TokenBias>();
}

}  // namespace lathe
