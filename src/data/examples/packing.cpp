#include "data/examples/packing.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/error.h"
#include "core/tensor.h"

namespace lathe {

Example fully_trained(std::span<const TokenId> ids) {
  Example example{{ids.begin(), ids.end()}, std::vector<bool>(ids.size(), true)};
  if (!ids.empty()) example.trained[0] = false;
  return example;
}

std::vector<std::vector<TokenId>> windows_of(std::span<const TokenId> tokens, int64_t length) {
  std::vector<std::vector<TokenId>> windows;
  for (int64_t first = 0; first + 1 < std::ssize(tokens); first += length) {
    windows.emplace_back(tokens.begin() + first,
                         tokens.begin() + std::min(first + length + 1, std::ssize(tokens)));
  }
  return windows;
}

int64_t rows_needed(const Example& example) {
  const auto last = std::find(example.trained.rbegin(), example.trained.rend(), true);
  return std::max<int64_t>(example.trained.rend() - last - 1, 0);
}

int64_t trained_tokens(const Example& example) {
  return std::count(example.trained.begin(), example.trained.end(), true);
}

int64_t shared_rows(std::span<const Example> group) {
  const Example* first = nullptr;
  int64_t rows = 0, sharers = 0;
  for (const Example& example : group) {
    const auto target = std::find(example.trained.begin(), example.trained.end(), true);
    if (target == example.trained.end()) continue;
    const int64_t unscored = std::max<int64_t>(target - example.trained.begin() - 1, 0);
    if (sharers++ == 0) {
      first = &example;
      rows = unscored;
    }
    const auto ids = example.ids.begin();
    rows = std::mismatch(ids, ids + std::min(rows, unscored), first->ids.begin()).first - ids;
  }
  return sharers > 1 ? rows : 0;
}

int64_t rows_needed(std::span<const Example> group, bool shares_prompt) {
  const int64_t shared = shares_prompt ? shared_rows(group) : 0;
  int64_t rows = shared;
  for (const Example& example : group) rows += std::max<int64_t>(rows_needed(example) - shared, 0);
  return rows;
}

std::vector<std::vector<int64_t>> pack(std::span<const int64_t> lengths, int64_t max_tokens,
                                       int64_t max_sequences, std::span<const int64_t> sequences) {
  std::vector<int64_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return lengths[a] > lengths[b]; });

  // Longest first, each into the emptiest group: even groups avoid a short, slow last micro-batch.
  const int64_t total = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  const int64_t all_sequences = sequences.empty()
                                    ? std::ssize(lengths)
                                    : std::accumulate(sequences.begin(), sequences.end(), int64_t{0});
  std::vector<std::vector<int64_t>> groups(
      std::max(ceil_div(total, max_tokens), ceil_div(all_sequences, max_sequences)));
  std::vector<int64_t> taken(groups.size());  // sequences, by group
  std::set<std::pair<int64_t, size_t>> open;  // (tokens, group)
  for (size_t group = 0; group < groups.size(); ++group) open.emplace(0, group);
  for (const int64_t index : order) {
    if (lengths[index] > max_tokens)
      fail("pack: a sequence of {} tokens exceeds the capacity of {}", lengths[index], max_tokens);
    const int64_t count = sequences.empty() ? 1 : sequences[index];
    if (count > max_sequences) fail("pack: {} sequences exceed the capacity of {}", count, max_sequences);
    auto emptiest = std::find_if(open.begin(), open.end(), [&](const auto& entry) {
      return taken[entry.second] + count <= max_sequences;
    });
    if (emptiest == open.end() || emptiest->first + lengths[index] > max_tokens) {
      emptiest = open.emplace(0, groups.size()).first;
      groups.emplace_back();
      taken.push_back(0);
    }
    const auto [tokens, group] = open.extract(emptiest).value();
    groups[group].push_back(index);
    taken[group] += count;
    if (taken[group] < max_sequences) open.emplace(tokens + lengths[index], group);
  }
  std::erase_if(groups, [](const auto& group) { return group.empty(); });
  return groups;
}

}  // namespace lathe
