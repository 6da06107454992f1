#include "runtime/cache/kv_cache.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace lathe {

KvCache::KvCache(Backend& backend, const Program& program, const CacheCapacity& capacity)
    : KvCache(backend, program, capacity.sequences, CachePlan(program, capacity)) {}

KvCache::KvCache(Backend& backend, const Program& program, int64_t sequences, CachePlan plan)
    : backend_(backend),
      memory_(backend.allocate(plan.bytes())),
      window_(program.graph.cache_window),
      run_tokens_(program.options.capacity.tokens),
      sequences_(sequences),
      pages_(plan.full.blocks),
      windows_(plan.window.blocks),
      states_(plan.state.blocks),
      page_info_(pages_.size()),
      window_owners_(windows_.size(), kNone),
      snapshot_prefixes_(states_.size()) {
  auto* next = static_cast<std::byte*>(memory_.get());
  for (const ValueInfo& value : program.graph.values) {
    if (value.storage != Storage::cache) continue;
    const int64_t blocks = plan.of(value.cache_kind).blocks;
    layers_.push_back(Tensor::dense(next, blocks, value.cols, value.form.dtype));
    kinds_.push_back(value.cache_kind);
    next += cache_layer_bytes(value, blocks);
  }
}

int64_t KvCache::free_forks() const {
  int64_t forks = pages_.free();
  if (has_windows()) forks = std::min(forks, windows_.free());
  return has_states() ? std::min(forks, states_.free()) : forks;
}

int64_t KvCache::most_sequences() const {
  const bool may_lack = has_states() || (has_windows() && windows_.size() < pages_.size());
  return may_lack ? sequences_ : std::numeric_limits<int64_t>::max();
}

void KvCache::claim_memory() {
  for (const Tensor& layer : layers_) backend_.zero(layer.data, layer.size() * size_of(layer.dtype));
}

void KvCache::forget_prefixes() {
  for (int32_t page = 0; page < pages_.size(); ++page) forget(page);
  for (int32_t slot = 0; slot < states_.size(); ++slot) forget_snapshot(slot);
  ++epoch_;
}

void KvCache::copy(CacheKind kind, int32_t to, int32_t from) {
  if (on_copy) on_copy(kind, to, from);
  for (size_t i = 0; i < layers_.size(); ++i) {
    const Tensor& layer = layers_[i];
    if (kinds_[i] == kind)
      backend_.copy(layer.address(to, 0), layer.address(from, 0), layer.cols * size_of(layer.dtype));
  }
}

int32_t KvCache::take_page() {
  const int32_t page = pages_.take();
  forget(page);
  detach_window(page);
  return page;
}

void KvCache::release_page(int32_t page) {
  pages_.release(page);
  if (!pages_.is_held(page) && !page_info_[page].entry) detach_window(page);
}

int64_t KvCache::remember(int32_t page, Key key) {
  const auto [entry, added] = known_.try_emplace(std::move(key), Known{page, ++last_prefix_id_});
  if (!added) {
    if (!has_windows() && !has_states()) return entry->second.prefix;
    // It was written again for lack of a window or a state, so the new page is the more useful.
    const int32_t old = std::exchange(entry->second.page, page);
    page_info_[old].entry.reset();
    forget(old);
  }
  page_info_[page].entry = entry;
  pages_.set_cached(page, true);
  return entry->second.prefix;
}

void KvCache::forget(int32_t page) {
  auto& entry = page_info_[page].entry;
  if (entry) known_.erase(*entry);
  entry.reset();
  pages_.set_cached(page, false);
  if (!pages_.is_held(page)) detach_window(page);
}

void KvCache::hold_window(int32_t page) {
  if (page_info_[page].window != kNone) return windows_.hold(page_info_[page].window);
  const int32_t window = windows_.take();
  if (window_owners_[window] != kNone) page_info_[window_owners_[window]].window = kNone;
  window_owners_[window] = page;
  page_info_[page].window = window;
  windows_.set_cached(window, true);
}

void KvCache::detach_window(int32_t page) {
  const int32_t window = std::exchange(page_info_[page].window, kNone);
  if (window == kNone) return;
  window_owners_[window] = kNone;
  windows_.set_cached(window, false);
}

int32_t KvCache::take_state() {
  const int32_t slot = states_.take();
  forget_snapshot(slot);
  return slot;
}

void KvCache::forget_snapshot(int32_t slot) {
  snapshots_.erase(std::exchange(snapshot_prefixes_[slot], 0));
  states_.set_cached(slot, false);
}

}  // namespace lathe
