#include "runtime/cache/block_pool.h"

namespace lathe {

BlockPool::BlockPool(int64_t count) : blocks_(count) {
  for (int32_t block = 0; block < count; ++block) blocks_[block].entry = empty_.insert(empty_.end(), block);
}

int32_t BlockPool::take() {
  const int32_t block = (empty_.empty() ? cached_ : empty_).front();
  hold(block);
  blocks_[block].cached = false;
  return block;
}

void BlockPool::hold(int32_t block) {
  Block& b = blocks_[block];
  if (b.holders++ == 0) (b.cached ? cached_ : empty_).erase(b.entry);
}

// An empty block is used again at once, so memory that was never needed is never touched.
void BlockPool::release(int32_t block) {
  Block& b = blocks_[block];
  if (--b.holders > 0) return;
  b.entry = b.cached ? cached_.insert(cached_.end(), block) : empty_.insert(empty_.begin(), block);
}

void BlockPool::set_cached(int32_t block, bool cached) {
  if (blocks_[block].cached == cached) return;
  hold(block);
  blocks_[block].cached = cached;
  release(block);
}

void BlockPool::demote(int32_t block) {
  const Block& b = blocks_[block];
  if (b.cached && b.holders == 0) cached_.splice(cached_.begin(), cached_, b.entry);
}

}  // namespace lathe
