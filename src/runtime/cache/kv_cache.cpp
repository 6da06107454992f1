#include "runtime/cache/kv_cache.h"

#include <utility>

#include "ops/nn/attention.h"
#include "runtime/memory_plan.h"

namespace lathe {

KvCache::KvCache(Backend& backend, const Program& program, int64_t pages)
    : backend_(backend), memory_(backend.allocate(pages * page_bytes(program))), pages_(pages) {
  auto* next = static_cast<std::byte*>(memory_.get());
  for (const ValueInfo& value : program.graph.values) {
    if (value.storage != Storage::cache) continue;
    layers_.push_back(Tensor::dense(next, pages, value.cols, value.form.dtype));
    next += layers_.back().size() * size_of(value.form.dtype);
  }
  for (int32_t page = 0; page < pages; ++page) pages_[page].idle_entry = idle_.insert(idle_.end(), page);
}

void KvCache::claim_memory() {
  for (const Tensor& layer : layers_) backend_.zero(layer.data, layer.size() * size_of(layer.dtype));
}

void KvCache::forget_prefixes() {
  for (int32_t page = 0; page < total_pages(); ++page) forget(page);
  ++epoch_;
}

int32_t KvCache::take_page() {
  const int32_t page = idle_.front();
  forget(page);
  hold(page);
  return page;
}

void KvCache::hold(int32_t page) {
  if (pages_[page].holders++ == 0) idle_.erase(pages_[page].idle_entry);
}

void KvCache::release(int32_t page) {
  Page& state = pages_[page];
  if (--state.holders == 0) state.idle_entry = idle_.insert(state.entry ? idle_.end() : idle_.begin(), page);
}

void KvCache::forget(int32_t page) {
  if (pages_[page].entry) known_.erase(*pages_[page].entry);
  pages_[page].entry.reset();
}

KvCache::Sequence::Sequence(const Sequence& other)
    : cache_(other.cache_),
      adapter_(other.adapter_),
      tokens_(other.tokens_),
      pages_(other.pages_.begin(), other.pages_.begin() + ceil_div(other.length(), kPageTokens)),
      prefixes_(other.prefixes_),
      epoch_(other.epoch_) {
  for (const int32_t page : pages_) cache_->hold(page);
}

void KvCache::Sequence::swap(Sequence& other) noexcept {
  std::swap(cache_, other.cache_);
  std::swap(adapter_, other.adapter_);
  std::swap(epoch_, other.epoch_);
  tokens_.swap(other.tokens_);
  pages_.swap(other.pages_);
  prefixes_.swap(other.prefixes_);
}

int64_t KvCache::Sequence::last_prefix() const { return prefixes_.empty() ? -adapter_ : prefixes_.back(); }

bool KvCache::Sequence::reserve(int64_t count) {
  if (count == 0) return true;
  const int64_t current = length() / kPageTokens, wanted = ceil_div(length() + count, kPageTokens);
  const bool begun = length() % kPageTokens != 0,
             shared = begun && cache_->pages_[pages_[current]].holders > 1;
  if (std::max<int64_t>(wanted - std::ssize(pages_), 0) + shared > cache_->free_pages()) return false;
  if (shared) {
    const int32_t copy = cache_->take_page();
    for (const Tensor& layer : cache_->layers_) {
      cache_->backend_.copy(layer.address(copy, 0), layer.address(pages_[current], 0),
                            layer.cols * size_of(layer.dtype));
    }
    cache_->release(std::exchange(pages_[current], copy));
  }
  // After a roll-back, a page that was full is about to hold other tokens.
  if (begun) cache_->forget(pages_[current]);
  while (std::ssize(pages_) < wanted) pages_.push_back(cache_->take_page());
  return true;
}

void KvCache::Sequence::append(std::span<const TokenId> tokens) {
  if (tokens_.empty()) epoch_ = cache_->epoch_;
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  for (int64_t full = std::ssize(prefixes_); full < length() / kPageTokens && epoch_ == cache_->epoch_;
       ++full) {
    const auto first = tokens_.begin() + full * kPageTokens;
    const auto [entry, added] = cache_->known_.try_emplace({last_prefix(), {first, first + kPageTokens}},
                                                           Known{pages_[full], ++cache_->last_prefix_id_});
    if (added) cache_->pages_[pages_[full]].entry = entry;
    prefixes_.push_back(entry->second.prefix);
  }
}

void KvCache::Sequence::truncate(int64_t length) {
  if (length < this->length()) tokens_.resize(length);
  prefixes_.resize(std::min<size_t>(prefixes_.size(), tokens_.size() / kPageTokens));
  // From the end, so that a prefix outlives its continuations.
  for (; std::ssize(pages_) > ceil_div(this->length(), kPageTokens); pages_.pop_back())
    cache_->release(pages_.back());
}

void KvCache::Sequence::reuse_pages(std::span<const TokenId> tokens) {
  if (tokens_.empty()) epoch_ = cache_->epoch_;
  while (epoch_ == cache_->epoch_ && length() == std::ssize(pages_) * kPageTokens &&
         length() + kPageTokens <= std::ssize(tokens)) {
    const std::span<const TokenId> next = tokens.subspan(tokens_.size(), kPageTokens);
    const auto entry = cache_->known_.find({last_prefix(), {next.begin(), next.end()}});
    if (entry == cache_->known_.end()) return;
    cache_->hold(entry->second.page);
    pages_.push_back(entry->second.page);
    prefixes_.push_back(entry->second.prefix);
    tokens_.insert(tokens_.end(), next.begin(), next.end());
  }
}

}  // namespace lathe
