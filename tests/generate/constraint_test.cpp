#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "generate/constraint/compiled_grammar.h"
#include "generate/constraint/constraint.h"
#include "support/models.h"

namespace lathe {
namespace {

grammar::TokenSet mask_of(Constraint& constraint) {
  grammar::TokenSet mask(ceil_div(kTinyVocabulary, 32), ~0u);
  constraint.fill_mask(mask);
  return mask;
}

// Drafts accept tokens and take them back, and samples fork. Neither may leave a trace.
RC_GTEST_PROP(Constraints, AreTheSameAfterForksAndRollbacks, (bool has_grammar)) {
  static const Model kModel = tiny_model("mistral");
  Sampling sampling{.min_tokens = 3};
  if (has_grammar) sampling.constraint.regex = "(a|bc)*é?d{0,2}";
  const Constraint start(sampling, kModel, std::array{TokenId{1}}, true);
  const auto any_token = rc::gen::element<TokenId>('a', 'b', 'c', 'd', 0xc3, 0xa9);
  Constraint used = start;
  std::vector<TokenId> kept;
  for (int step = 0; step < 12; ++step) {
    const TokenId token = *any_token;
    const bool is_allowed = grammar::has_token(mask_of(used), token);
    Constraint(used).accept(*any_token);
    RC_ASSERT(used.accept(token) == is_allowed);
    if (is_allowed) kept.push_back(token);
    const bool has_ended = *rc::gen::arbitrary<bool>() && used.accept(kModel.stop_tokens.at(0));
    const auto taken_back = *rc::gen::inRange<int64_t>(0, std::min<int64_t>(std::ssize(kept), 1) + 1);
    used.rollback(taken_back + has_ended);
    kept.resize(kept.size() - taken_back);

    Constraint fresh = start;
    for (const TokenId earlier : kept) RC_ASSERT(fresh.accept(earlier));
    RC_ASSERT(mask_of(used) == mask_of(fresh));
  }
}

TEST(Constraints, ShareACompiledGrammar) {
  const Model model = tiny_model("mistral");
  const auto compiled = [&](const char* regex) {
    return grammar::compile_grammar({.regex = regex}, model.text, kTinyVocabulary, {}).get();
  };
  const auto first = compiled("a+"), other = compiled("b+");
  EXPECT_EQ(compiled("a+"), first);
  EXPECT_NE(other, first);
  EXPECT_EQ(other->vocabulary, first->vocabulary);
}

}  // namespace
}  // namespace lathe
