#pragma once

#include <cstdint>
#include <list>
#include <vector>

namespace lathe {

// Counts the holders of numbered blocks: the pages or the state slots of a cache. A block that nobody holds
// is free, but keeps its contents until it is taken. Blocks whose contents are marked as cached are taken
// last, and of those the least recently used first.
class BlockPool {
 public:
  explicit BlockPool(int64_t count);

  int64_t size() const { return std::ssize(blocks_); }
  int64_t free() const { return std::ssize(empty_) + std::ssize(cached_); }
  int64_t held() const { return size() - free(); }
  int32_t holders(int32_t block) const { return blocks_[block].holders; }
  bool is_held(int32_t block) const { return blocks_[block].holders > 0; }
  bool is_shared(int32_t block) const { return blocks_[block].holders > 1; }

  // A free block, now with one holder. There must be one.
  int32_t take();
  void hold(int32_t block);
  void release(int32_t block);
  void set_cached(int32_t block, bool cached);
  // If it is free and cached, it will be the first of those to be taken.
  void demote(int32_t block);

 private:
  struct Block {
    int32_t holders = 0;
    bool cached = false;
    std::list<int32_t>::iterator entry;  // in empty_ or cached_, while it has no holders
  };

  std::vector<Block> blocks_;
  std::list<int32_t> empty_, cached_;  // the free blocks, in the order in which they are taken
};

}  // namespace lathe
