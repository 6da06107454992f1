#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "data/examples/example.h"

namespace lathe {

// Stores examples end to end, in 4 bytes for each token and 16 for each example. Growing never copies them.
class ExampleStore {
 public:
  struct Cursor {
    const ExampleStore* store;
    size_t index;

    Example operator*() const { return store->at(index); }
    void operator++() { ++index; }
    bool operator==(const Cursor&) const = default;
  };

  void add(const Example& example);

  size_t size() const { return entries_.size(); }
  bool empty() const { return entries_.empty(); }
  Example at(size_t index) const;
  Example operator[](size_t index) const { return at(index); }
  int64_t line(size_t index) const { return entries_[index].line; }
  int64_t row(size_t index) const { return entries_[index].row; }
  Cursor begin() const { return {this, 0}; }
  Cursor end() const { return {this, size()}; }

  // Moves the examples out whose index is `chosen`. Both parts keep their order.
  std::vector<Example> take(const std::function<bool(int64_t index)>& chosen);
  std::vector<Example> take_all();

 private:
  struct Entry {
    int64_t end = 0;  // in tokens_
    uint32_t line = 0;
    int32_t row = -1;
  };

  // Holds up to the next change, which may be in a later example.
  struct WeightChange {
    int64_t at = 0;  // in tokens_
    float weight = 1;
  };

  std::deque<TokenId> tokens_;  // a trained token's id is complemented
  std::deque<Entry> entries_;
  std::deque<WeightChange> changes_;  // of the trained tokens' weight, which starts at 1
  int64_t freed_ = 0;                 // tokens that take() has removed from the front
};

// Extends a hash of examples' tokens, of which are trained, and of their weights. Checkpoints store it, so
// the algorithm must not change.
uint64_t add_to_hash(uint64_t hash, const Example& example);

}  // namespace lathe
