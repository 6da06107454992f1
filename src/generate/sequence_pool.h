#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "generate/decoder.h"

namespace lathe {

// A sequence whose pages may be evicted at any time, and are then computed again from its tokens.
struct PooledSequence {
  std::vector<TokenId> tokens;
  KvCache::Sequence cached;  // a prefix of `tokens`
  uint64_t last_use = 0;

  void truncate(int64_t length) {
    tokens.resize(length);
    cached.truncate(length);
  }
};

// A decoder for a caller that chooses the tokens itself, and the sequences that share its pages.
class SequencePool {
 public:
  struct Append {
    PooledSequence* sequence;
    std::span<const TokenId> tokens;
    int64_t rows;  // of logits, for the last tokens of the extended sequence
  };

  // With pages for `sequences` of `length` tokens each, if memory allows.
  SequencePool(Session& session, const Model& model, int64_t sequences, int64_t length);

  int64_t longest_sequence() const { return decoder_.longest_sequence(); }

  // A fork of `parent`, or an empty sequence if that is null. The result must not outlive the pool. Dropping
  // it does not touch the pool, so any thread may do that at any time.
  std::shared_ptr<PooledSequence> add(const PooledSequence* parent);

  // Writes each append's rows of logits to host memory, one after the other. It takes as many runs as the
  // token budget and the pages call for, and calls `poll`, which may be empty, between them. If this throws,
  // every sequence has the tokens that it had.
  void extend(std::span<const Append> appends, float* logits, const std::function<void()>& poll);

 private:
  struct Job {
    PooledSequence* sequence;
    int64_t first_scored;  // the tokens from here on need logits
    float* logits;
  };

  void free_dropped();
  bool evict_other_than(const PooledSequence& kept);
  void run_once(std::span<const Job> jobs);
  void run_all(std::vector<Job> jobs, const std::function<void()>& poll);

  Backend& backend_;
  const int64_t vocabulary_;
  Decoder decoder_;
  std::vector<std::shared_ptr<PooledSequence>> sequences_;
  uint64_t calls_ = 0;
};

}  // namespace lathe
