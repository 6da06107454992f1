#pragma once

#include <memory>
#include <vector>

#include "api/engine.h"
#include "lathe/cache.h"

namespace lathe::api {

// The tokens that the user sees. The pages hold a prefix of them, and can be given up at any time.
struct HeldSequence {
  Tokens tokens;
  KvCache::Sequence written;
  uint64_t last_use = 0;
};

// A decoder, and the sequences that share its pages. Its calls need the engine's turn.
class PagePool {
 public:
  // A sequence that is to be written to its end.
  struct Job {
    HeldSequence* sequence;
    int64_t first_scored;  // the tokens from here on need logits
    float* logits;         // where they go
  };

  PagePool(std::shared_ptr<Engine> engine, const CacheSize& size);

  Engine& engine() const { return *engine_; }
  int64_t longest_sequence() const { return decoder_.longest_sequence(); }

  // A fork of `parent`, or an empty sequence if that is null.
  std::shared_ptr<HeldSequence> add(const HeldSequence* parent);
  // In as many runs as the decoder's capacity and its pages call for.
  void write(std::vector<Job> jobs, const Poll& poll);

 private:
  void sweep();
  void run_some(std::span<const Job> jobs);
  bool evict_for(const HeldSequence& needy);

  const std::shared_ptr<Engine> engine_;
  Decoder decoder_;
  // A handle just lets go of its sequence, and sweep() frees the pages. So no destructor waits for the
  // engine, which could deadlock a garbage collector.
  std::vector<std::shared_ptr<HeldSequence>> sequences_;
  uint64_t calls_ = 0;
};

}  // namespace lathe::api
