#pragma once

#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "core/token_id.h"
#include "graph/program.h"

namespace lathe {

// A paged KV cache: keys and values in pages of kPageTokens, written in place. Sequences share pages: a
// shared page is never written, but copied first. For prefix caching, full pages can be looked up by their
// tokens until they are evicted.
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

    // Makes room to write `count` more tokens. False, with nothing changed, if there are too few pages.
    bool reserve(int64_t count);
    // Records tokens whose keys and values have been written to the reserved room.
    void append(std::span<const TokenId> tokens);
    // Rolls back to `length` tokens, and gives up any reserved room.
    void truncate(int64_t length);
    // Extends this sequence towards `tokens` with full pages from the prefix cache.
    void reuse_pages(std::span<const TokenId> tokens);

   private:
    void swap(Sequence& other) noexcept;
    int64_t last_prefix() const;

    KvCache* cache_;
    int32_t adapter_ = 0;
    std::vector<TokenId> tokens_;
    std::vector<int32_t> pages_;
    std::vector<int64_t> prefixes_;  // by full page: the id of the prefix that ends with it
    uint64_t epoch_ = 0;             // of the cache when the first token was written
  };

  KvCache(Backend& backend, const Program& program, int64_t pages);
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;

  const std::vector<Tensor>& layers() const { return layers_; }
  int64_t total_pages() const { return std::ssize(pages_); }
  int64_t free_pages() const { return std::ssize(idle_); }

  // Has the system back every page with memory now, not when it is first written. Call it before any is.
  void claim_memory();
  // Empties the prefix cache, for when the weights change.
  void forget_prefixes();

 private:
  // The id of the prefix before a page, and the page's own tokens. Ids count up from 1, and the empty prefix
  // has the id -adapter.
  using Key = std::pair<int64_t, std::vector<TokenId>>;
  struct Known {
    int32_t page;
    int64_t prefix;
  };
  struct Page {
    int32_t holders = 0;
    std::optional<std::map<Key, Known>::iterator> entry;
    std::list<int32_t>::iterator idle_entry;  // in idle_, while it has no holders
  };

  int32_t take_page();
  void hold(int32_t page);
  void release(int32_t page);
  void forget(int32_t page);

  Backend& backend_;
  Backend::Memory memory_;
  std::vector<Tensor> layers_;
  std::vector<Page> pages_;
  std::list<int32_t> idle_;  // in order of reuse: uncached pages, then the least recently used
  std::map<Key, Known> known_;
  int64_t last_prefix_id_ = 0;
  uint64_t epoch_ = 0;
};

}  // namespace lathe
