#include "data/examples/example_store.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/random.h"

namespace lathe {

void ExampleStore::add(const Example& example) {
  for (size_t i = 0; i < example.ids.size(); ++i) {
    const float weight = example.weights.empty() ? 1 : example.weights[i];
    if (example.trained[i] && weight != (changes_.empty() ? 1 : changes_.back().weight))
      changes_.push_back({std::ssize(tokens_), weight});
    tokens_.push_back(example.trained[i] ? ~example.ids[i] : example.ids[i]);
  }
  entries_.push_back(
      {std::ssize(tokens_), static_cast<uint32_t>(example.line), static_cast<int32_t>(example.row)});
}

Example ExampleStore::at(size_t index) const {
  const Entry& entry = entries_.at(index);
  const int64_t begin = index == 0 ? freed_ : entries_[index - 1].end;
  Example example{.ids = {tokens_.begin() + (begin - freed_), tokens_.begin() + (entry.end - freed_)},
                  .line = entry.line,
                  .row = entry.row};
  example.trained.resize(example.ids.size());
  auto change = std::partition_point(changes_.begin(), changes_.end(),
                                     [&](const WeightChange& one) { return one.at < begin; });
  float weight = change == changes_.begin() ? 1 : std::prev(change)->weight;
  for (int64_t i = 0; i < std::ssize(example.ids); ++i) {
    if (example.ids[i] >= 0) continue;
    example.ids[i] = ~example.ids[i];
    example.trained[i] = true;
    if (change != changes_.end() && change->at == begin + i) weight = change++->weight;
    if (weight == 1) continue;
    example.weights.resize(example.ids.size(), 1);
    example.weights[i] = weight;
  }
  return example;
}

std::vector<Example> ExampleStore::take(const std::function<bool(int64_t)>& chosen) {
  ExampleStore rest = std::exchange(*this, {});
  std::vector<Example> taken;
  // Each example is freed as it moves, so that none is held twice.
  for (int64_t index = 0; !rest.empty(); ++index) {
    if (chosen(index)) {
      taken.push_back(rest[0]);
    } else {
      add(rest[0]);
    }
    const int64_t end = rest.entries_.front().end;
    rest.tokens_.erase(rest.tokens_.begin(), rest.tokens_.begin() + (end - std::exchange(rest.freed_, end)));
    rest.entries_.pop_front();
  }
  return taken;
}

std::vector<Example> ExampleStore::take_all() {
  return take([](int64_t) { return true; });
}

uint64_t add_to_hash(uint64_t hash, const Example& example) {
  for (size_t i = 0; i < example.ids.size(); ++i)
    hash = scramble(hash +
                    (uint64_t{i} << 33 | static_cast<uint64_t>(example.ids[i]) << 1 | example.trained[i]));
  for (const float weight : example.weights) hash = scramble(hash + std::bit_cast<uint32_t>(weight));
  return hash;
}

}  // namespace lathe
