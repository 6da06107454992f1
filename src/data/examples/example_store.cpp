#include "data/examples/example_store.h"

#include <utility>

#include "core/random.h"

namespace lathe {

void ExampleStore::add(const Example& example) {
  for (size_t i = 0; i < example.ids.size(); ++i)
    tokens_.push_back(example.trained[i] ? ~example.ids[i] : example.ids[i]);
  entries_.push_back({std::ssize(tokens_), example.line});
}

Example ExampleStore::at(size_t index) const {
  const Entry& entry = entries_.at(index);
  Example example{
      .ids = {tokens_.begin() + (index == 0 ? 0 : entries_[index - 1].end), tokens_.begin() + entry.end},
      .line = entry.line};
  example.trained.resize(example.ids.size());
  for (size_t i = 0; i < example.ids.size(); ++i) {
    if (example.ids[i] >= 0) continue;
    example.ids[i] = ~example.ids[i];
    example.trained[i] = true;
  }
  return example;
}

std::vector<Example> ExampleStore::take(const std::function<bool(int64_t)>& chosen) {
  ExampleStore rest = std::exchange(*this, {});
  std::vector<Example> taken;
  // Each example is freed as it moves, so that none is held twice.
  for (int64_t index = 0, freed = 0; !rest.empty(); ++index) {
    const int64_t length = rest.entries_.front().end -= freed;
    if (chosen(index)) {
      taken.push_back(rest[0]);
    } else {
      add(rest[0]);
    }
    rest.tokens_.erase(rest.tokens_.begin(), rest.tokens_.begin() + length);
    rest.entries_.pop_front();
    freed += length;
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
  return hash;
}

}  // namespace lathe
