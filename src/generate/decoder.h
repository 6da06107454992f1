#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "generate/draft/options.h"
#include "generate/lockstep.h"
#include "models/model.h"
#include "runtime/cache/kv_cache.h"
#include "runtime/memory_plan.h"
#include "runtime/session.h"

namespace lathe {

struct DecodeOptions {
  int64_t sequences = 1;  // at a time
  int64_t length = 2048;  // of the longest sequence
  int64_t tokens = 0;     // in one run; default: enough for full speed
  int64_t pages = 0;      // default: enough for every sequence, if memory allows
  int64_t held = 0;       // sequences that the cache holds at a time; default: `sequences`
  // For requests that come from many clients. They share the generator fairly, and do not just queue.
  bool interactive = false;
  DraftOptions draft;
  std::optional<TensorRank> tensor = {};  // to plan for; default: the device's
};

// The rows of logits that a run needs: one for each sequence, and more for drafts and for scoring prompts.
int64_t logit_rows(const DecodeOptions& options);

// A draft model has weights and an arena of its own, and a cache of the same capacity as its target's.
struct DraftPlan {
  std::shared_ptr<const Model> model;
  Program program;
  MemoryPlan memory;  // without the cache
};

struct DecodePlan {
  Program program;
  CacheCapacity cache;
  MemoryPlan memory;
  std::vector<Program> adapted;  // for adapters 1, 2...
  bool interactive = false;
  DraftOptions draft;
  std::optional<DraftPlan> draft_model;

  // Turns on speculative decoding, and adds a draft model to `memory`. Call it before size_cache(). A model
  // with recurrent layers gets a warning instead.
  void add_draft(const Model& model, const DeviceContext& device, const DraftOptions& options);
  // Gives the cache as much of `most` as fits in `bytes`, but at least room for one sequence of any length.
  void size_cache(const CacheCapacity& most, int64_t bytes);
};

// The length to plan for when prompts are not known in advance. A `context` of 0 stands for the model's own,
// clamped to between 1,024 and 8,192, and no more than LongRoPE's short factors serve.
int64_t resolve_context(int64_t context, const Model& model);

// Allocates nothing. `adapted` have graphs over the model's own list of parameters. All ranks of a tensor
// group call it with the same options.
DecodePlan plan_decoding(const Model& model, const DeviceContext& device, const DecodeOptions& options,
                         std::span<const Model> adapted = {});

// Throws InputError with the bytes needed and the flags that would help.
void require_fit(const DecodePlan& plan, const DeviceContext& device);

// For a session whose weights are loaded, and which may hold other programs and caches. The plan counts only
// what it adds. Throws InputError with `remedy` if that does not fit.
DecodePlan plan_decoding_in(Session& session, const Model& model, const DecodeOptions& options,
                            std::string_view remedy);

// New tokens for a sequence that has reserved room for them.
struct Extension {
  KvCache::Sequence* sequence;
  std::span<const TokenId> tokens;
  int64_t wants_logits = 1;  // for this many of the last of them
};

// A model over a KV cache. Prefill and decoding are both extend().
class Decoder {
 public:
  Decoder(Session& session, DecodePlan plan);

  const RowCounts& capacity() const { return executors_.front()->program().options.capacity; }
  int64_t longest_sequence() const { return executors_.front()->program().options.limits.sequence_length; }
  // The model itself counts as adapter 0.
  int32_t adapters() const { return static_cast<int32_t>(executors_.size()); }
  // An adapter may have more tokens than its base.
  int64_t largest_vocabulary() const;

  // If the weights have changed, this empties the prefix cache and marks every sequence stale.
  KvCache& cache();

  // Returns logits on the device, the rows that the extensions want, in order. They last until the
  // session next runs or binds a program. The sequences must have the same adapter.
  Tensor extend(std::span<const Extension> extensions);

  // If the model is split over tensor ranks, all of them make a decoder, and only the first extends it.
  Lockstep& lockstep() { return lockstep_; }

 private:
  ParameterStore& store_;
  uint64_t weights_version_;
  Ranks alone_;
  Ranks& group_;  // that the model is split over
  KvCache cache_;
  Lockstep lockstep_;
  std::vector<std::shared_ptr<Executor>> executors_;  // by adapter
};

}  // namespace lathe
