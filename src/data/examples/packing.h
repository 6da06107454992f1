#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/examples/example.h"

namespace lathe {

// Every token but the first is trained.
Example fully_trained(std::span<const TokenId> ids);

// Cuts a text into windows of `length` predictions. Neighbours share a token, so each is predicted exactly
// once.
std::vector<std::vector<TokenId>> windows_of(std::span<const TokenId> tokens, int64_t length);

// The rows an example takes: tokens up to the one that predicts its last trained token.
int64_t rows_needed(const Example& example);
int64_t trained_tokens(const Example& example);

// How many first rows the examples have in common. No such row predicts a trained token, so each continuation
// repeats the prompt's last token. It is 0 unless two of them have a trained token.
int64_t shared_rows(std::span<const Example> group);
// The rows that a group takes, with its common start counted once or for each example.
int64_t rows_needed(std::span<const Example> group, bool shares_prompt);

// Packs the indices of `lengths` into few groups of similar size. No group exceeds either limit. `sequences`
// says how many each entry counts as; by default one.
std::vector<std::vector<int64_t>> pack(std::span<const int64_t> lengths, int64_t max_tokens,
                                       int64_t max_sequences, std::span<const int64_t> sequences = {});

}  // namespace lathe
