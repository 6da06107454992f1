#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "lathe/model.h"

namespace lathe::api {

struct CacheState;

// Tokens whose keys and values a Cache holds. It keeps the cache alive, and gives up its pages when it goes.
class Sequence {
 public:
  Sequence(Sequence&&) noexcept;
  Sequence& operator=(Sequence&&) noexcept;
  ~Sequence();

  Tokens tokens() const;
  int64_t length() const;

  // A sequence with the same tokens, which goes its own way from here. The two share their pages.
  Sequence fork() const;
  // Rolls back to the first `length` tokens.
  void truncate(int64_t length);

 private:
  friend class Cache;
  struct State;
  explicit Sequence(std::unique_ptr<State> state);
  State& state() const;

  std::unique_ptr<State> state_;
};

struct Extension {
  Sequence& sequence;
  Tokens tokens;  // any number, or none
};

enum class LogitsOf : uint8_t {
  last,  // a row for each extension: what follows its sequence's last token
  all,   // a row for each new token, extension after extension
};

struct Logits {
  int64_t rows = 0, vocabulary = 0;
  std::vector<float> values;  // [rows, vocabulary], in host memory

  const float* row(int64_t index) const { return values.data() + index * vocabulary; }
};

struct CacheSize {
  int64_t sequences = 16;  // that have room at once, if memory allows
  int64_t length = 0;      // of the longest; default: 2,048, or the model's positions if they are fewer
};

// A paged KV cache over a model, which it keeps alive. Copies are handles to the same cache.
// Logits are always those of the current weights. A sequence whose pages were written before a training step,
// or were taken for lack of room, is computed again when it is next extended.
class Cache {
 public:
  explicit Cache(const Model& model, const CacheSize& size = {});
  Cache(const Cache&) = default;
  Cache& operator=(const Cache&) = default;

  // An empty one.
  Sequence sequence() const;

  // Appends to each sequence at its own position. If this throws, every sequence has the tokens that it had.
  Logits extend(const std::vector<Extension>& extensions, LogitsOf wanted = LogitsOf::last,
                const Poll& poll = {}) const;

 private:
  std::shared_ptr<CacheState> state_;
};

}  // namespace lathe::api
