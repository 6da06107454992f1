#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "core/token_id.h"
#include "runtime/batch.h"
#include "runtime/cache/block_pool.h"
#include "runtime/cache/cache_plan.h"

namespace lathe {

// What a model keeps of its sequences between runs, in three kinds of layer:
//   full     keys and values in pages of kPageTokens. A sequence holds all of its pages.
//   window   the same for sliding layers. A page may have a window page, which a sequence holds only while
//   its
//            window reaches it.
//   state    a slot for each sequence, updated in place. The state at the end of a page is kept as a
//   snapshot.
// Sequences share all three with copy-on-write. For prefix caching and roll-backs, full pages, their window
// pages and snapshots can be found again until their room is needed.
class KvCache {
 public:
  // Holds pages until it is destroyed, which must happen before the cache is. A copy is a fork.
  class Sequence {
   public:
    // Sequences under different adapters never find each other's pages. Adapter 0 is the model itself.
    explicit Sequence(KvCache& cache, int32_t adapter = 0) : cache_(&cache), adapter_(adapter) {}
    Sequence(const Sequence& other);
    Sequence(Sequence&& other) noexcept : cache_(other.cache_) { swap(other); }
    Sequence& operator=(Sequence other) noexcept {
      swap(other);
      return *this;
    }
    ~Sequence() { truncate(0); }

    const std::vector<TokenId>& tokens() const { return tokens_; }
    const std::vector<int32_t>& pages() const { return pages_; }
    int64_t length() const { return std::ssize(tokens_); }
    int32_t adapter() const { return adapter_; }
    // Its pages were written before forget_prefixes(). Roll it back to nothing and write them again.
    bool is_stale() const { return !tokens_.empty() && epoch_ != cache_->epoch_; }

    // Makes room to write `count` more tokens. False, with nothing changed, if there is too little. Window
    // pages are reserved for one run only, so call it before each.
    bool reserve(int64_t count) { return reserve(count, count); }
    // The same, where the next run writes at most `in_run` of them.
    bool reserve(int64_t count, int64_t in_run);
    bool has_room(int64_t count) const;
    // Where a run that could reach `end`, of `total` tokens, should stop so that a useful snapshot is kept.
    int64_t next_stop(int64_t end, int64_t total) const;
    // Adds the tokens to a batch, with the pages and the slot that they need.
    void add_to(Batch& batch, std::span<const TokenId> tokens) const;
    // Records tokens that have been written to the reserved room, and frees the pages behind the window.
    void append(std::span<const TokenId> tokens);
    // Rolls back to `length` tokens, and gives up any reserved room. If the window or the state there is no
    // longer kept, it goes further back, to where they are. The caller then writes the difference again.
    void truncate(int64_t length);
    // Extends this sequence towards `tokens` with full pages from the prefix cache.
    void reuse_pages(std::span<const TokenId> tokens);

   private:
    void swap(Sequence& other) noexcept;
    int64_t last_prefix() const;
    int64_t first_window_page(int64_t length) const;
    bool can_resume_at(int64_t length) const;
    int64_t resume_point(int64_t length, int64_t least) const;
    void hold_windows(int64_t begin, int64_t end);
    void hold_state(int32_t slot);
    void hold_snapshot();
    void unshare_page();
    void unshare_state();
    void keep_snapshot(bool is_passing);

    KvCache* cache_;
    int32_t adapter_ = 0;
    std::vector<TokenId> tokens_;
    std::vector<int32_t> pages_;
    std::vector<int64_t> prefixes_;              // by full page: the id of the prefix that ends with it
    uint64_t epoch_ = 0;                         // of the cache when the first token was written
    int64_t window_begin_ = 0, window_end_ = 0;  // it holds the window pages of these pages_
    int32_t state_ = kNone;
    int64_t branch_ = 0;  // the length of a prefix that another sequence shares, but left no snapshot of
    int64_t passing_snapshot_ = 0;  // the prefix of its last snapshot, if the next one supersedes that
  };

  KvCache(Backend& backend, const Program& program, const CacheCapacity& capacity);
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;

  const std::vector<Tensor>& layers() const { return layers_; }
  int64_t total_pages() const { return pages_.size(); }
  int64_t free_pages() const { return pages_.free(); }
  const BlockPool& pages() const { return pages_; }
  // Each is empty without layers of its kind.
  const BlockPool& window_pages() const { return windows_; }
  const BlockPool& states() const { return states_; }
  // How many forks could each write a token now.
  int64_t free_forks() const;
  // Up to this many sequences never lack window pages or states.
  int64_t most_sequences() const;

  // Has the system back every page with memory now, not when it is first written. Call it before any is.
  void claim_memory();
  // Empties the prefix cache, for when the weights change.
  void forget_prefixes();

  // Copies a page or a slot in every layer of its kind, as copy-on-write does. `on_copy` hears of each, so
  // that other tensor ranks can repeat it.
  void copy(CacheKind kind, int32_t to, int32_t from);
  std::function<void(CacheKind kind, int32_t to, int32_t from)> on_copy;

 private:
  static constexpr int32_t kNone = -1;

  // The id of the prefix before a page, and the page's own tokens. Ids count up from 1, and the empty prefix
  // has the id -adapter.
  using Key = std::pair<int64_t, std::vector<TokenId>>;
  struct Known {
    int32_t page;
    int64_t prefix;
  };
  struct Page {
    std::optional<std::map<Key, Known>::iterator> entry;
    int32_t window = kNone;
  };

  KvCache(Backend& backend, const Program& program, int64_t sequences, CachePlan plan);

  bool has_windows() const { return windows_.size() > 0; }
  bool has_states() const { return states_.size() > 0; }
  int32_t take_page();
  void release_page(int32_t page);
  // Lets the prefix cache find a full page, and returns the id of the prefix that ends with it.
  int64_t remember(int32_t page, Key key);
  void forget(int32_t page);
  // Gives the page a window page if it has none.
  void hold_window(int32_t page);
  void detach_window(int32_t page);
  int32_t take_state();
  void forget_snapshot(int32_t slot);

  Backend& backend_;
  Backend::Memory memory_;
  std::vector<Tensor> layers_;
  std::vector<CacheKind> kinds_;  // by layer
  const int64_t window_, run_tokens_, sequences_;
  BlockPool pages_, windows_, states_;
  std::vector<Page> page_info_;
  std::vector<int32_t> window_owners_;  // by window page
  std::map<Key, Known> known_;
  std::map<int64_t, int32_t> snapshots_;    // slots, by prefix
  std::vector<int64_t> snapshot_prefixes_;  // by slot; 0 for one that is no snapshot
  int64_t last_prefix_id_ = 0;
  uint64_t epoch_ = 0;
};

}  // namespace lathe
