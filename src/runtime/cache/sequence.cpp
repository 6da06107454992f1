#include <algorithm>
#include <utility>

#include "ops/nn/attention.h"
#include "runtime/cache/kv_cache.h"

namespace lathe {

KvCache::Sequence::Sequence(const Sequence& other)
    : cache_(other.cache_),
      adapter_(other.adapter_),
      tokens_(other.tokens_),
      pages_(other.pages_.begin(), other.pages_.begin() + ceil_div(other.length(), kPageTokens)),
      prefixes_(other.prefixes_),
      epoch_(other.epoch_) {
  for (const int32_t page : pages_) cache_->pages_.hold(page);
  hold_windows(other.window_begin_, std::ssize(pages_));
  if (!tokens_.empty()) hold_state(other.state_);
}

void KvCache::Sequence::swap(Sequence& other) noexcept {
  std::swap(cache_, other.cache_);
  std::swap(adapter_, other.adapter_);
  tokens_.swap(other.tokens_);
  pages_.swap(other.pages_);
  prefixes_.swap(other.prefixes_);
  std::swap(epoch_, other.epoch_);
  std::swap(window_begin_, other.window_begin_);
  std::swap(window_end_, other.window_end_);
  std::swap(state_, other.state_);
  std::swap(branch_, other.branch_);
  std::swap(passing_snapshot_, other.passing_snapshot_);
}

int64_t KvCache::Sequence::last_prefix() const { return prefixes_.empty() ? -adapter_ : prefixes_.back(); }

// The first page that the token after `length` others sees.
int64_t KvCache::Sequence::first_window_page(int64_t length) const {
  return AttentionOp{.window = cache_->window_}.first_key(length) / kPageTokens;
}

bool KvCache::Sequence::can_resume_at(int64_t length) const {
  if (cache_->has_states()) {
    const int64_t full = length / kPageTokens;
    if (length % kPageTokens != 0 || full > std::ssize(prefixes_) ||
        !cache_->snapshots_.contains(prefixes_[full - 1]))
      return false;
  }
  return !cache_->has_windows() ||
         std::all_of(pages_.begin() + first_window_page(length),
                     pages_.begin() + ceil_div(length, kPageTokens),
                     [&](int32_t page) { return cache_->page_info_[page].window != kNone; });
}

// `length` or the end of an earlier page, whichever is the last to have its window and state. Or else
// `least`.
int64_t KvCache::Sequence::resume_point(int64_t length, int64_t least) const {
  while (length > least && !can_resume_at(length)) length = (length - 1) / kPageTokens * kPageTokens;
  return std::max(length, least);
}

// In place of those that it holds. Pages are released so that the furthest from the new window go first.
void KvCache::Sequence::hold_windows(int64_t begin, int64_t end) {
  if (!cache_->has_windows() || (begin == window_begin_ && end == window_end_)) return;
  for (int64_t i = begin; i < end; ++i) cache_->hold_window(pages_[i]);
  for (int64_t i = 0; i < window_end_ - window_begin_; ++i) {
    const int32_t page = pages_[begin > window_begin_ ? window_begin_ + i : window_end_ - 1 - i];
    cache_->windows_.release(cache_->page_info_[page].window);
  }
  window_begin_ = begin;
  window_end_ = end;
}

void KvCache::Sequence::hold_state(int32_t slot) {
  if (slot != kNone) cache_->states_.hold(slot);
  if (state_ != kNone) cache_->states_.release(state_);
  state_ = slot;
}

void KvCache::Sequence::hold_snapshot() {
  if (cache_->has_states()) hold_state(tokens_.empty() ? kNone : cache_->snapshots_.at(prefixes_.back()));
}

// Replaces the page that it is in the middle of with a copy.
void KvCache::Sequence::unshare_page() {
  int32_t& page = pages_[length() / kPageTokens];
  const int32_t copy = cache_->take_page();
  cache_->copy(CacheKind::full, copy, page);
  if (cache_->has_windows()) {
    cache_->hold_window(copy);
    cache_->copy(CacheKind::window, cache_->page_info_[copy].window, cache_->page_info_[page].window);
    cache_->windows_.release(cache_->page_info_[page].window);
  }
  cache_->release_page(std::exchange(page, copy));
}

// A snapshot stays behind if there is another slot to go on in.
void KvCache::Sequence::unshare_state() {
  BlockPool& states = cache_->states_;
  if (state_ != kNone && !states.is_shared(state_) &&
      (cache_->snapshot_prefixes_[state_] == 0 || states.free() == 0))
    return cache_->forget_snapshot(state_);
  const int32_t own = cache_->take_state();
  if (state_ != kNone) {
    cache_->copy(CacheKind::state, own, state_);
    states.release(state_);
  }
  state_ = own;
}

bool KvCache::Sequence::reserve(int64_t count, int64_t in_run) {
  if (count == 0) return true;
  KvCache& c = *cache_;
  const int64_t current = length() / kPageTokens, wanted = ceil_div(length() + count, kPageTokens);
  const int64_t window_end =
      std::max(window_end_, ceil_div(length() + std::min(in_run, c.run_tokens_), kPageTokens));
  const bool begun = length() % kPageTokens != 0, shared = begun && c.pages_.is_shared(pages_[current]);
  if (std::max<int64_t>(wanted - std::ssize(pages_), 0) + shared > c.pages_.free()) return false;
  if (c.has_windows() && window_end - window_end_ + shared > c.windows_.free()) return false;
  if (c.has_states() && (state_ == kNone || c.states_.is_shared(state_)) && c.states_.free() == 0)
    return false;

  if (shared) unshare_page();
  // After a roll-back, a page that was full is about to hold other tokens.
  if (begun) c.forget(pages_[current]);
  while (std::ssize(pages_) < wanted) pages_.push_back(c.take_page());
  hold_windows(window_begin_, window_end);
  if (c.has_states()) unshare_state();
  return true;
}

bool KvCache::Sequence::has_room(int64_t count) const {
  const KvCache& c = *cache_;
  const int64_t wanted = ceil_div(length() + count, kPageTokens);
  return wanted <= std::ssize(pages_) && (!c.has_windows() || wanted <= window_end_) &&
         (!c.has_states() ||
          (state_ != kNone && !c.states_.is_shared(state_) && c.snapshot_prefixes_[state_] == 0));
}

// A prompt's last token always runs again, for its logits, so the snapshot to keep is the last before it.
int64_t KvCache::Sequence::next_stop(int64_t end, int64_t total) const {
  if (!cache_->has_states()) return end;
  if (length() < branch_ && branch_ < end) return branch_;
  const int64_t page_end = std::min(end, total - 1) / kPageTokens * kPageTokens;
  return page_end > length() ? page_end : end;
}

void KvCache::Sequence::add_to(Batch& batch, std::span<const TokenId> tokens) const {
  const int64_t end = length() + std::ssize(tokens), pages = ceil_div(end, kPageTokens);
  batch.ids.insert(batch.ids.end(), tokens.begin(), tokens.end());
  for (int64_t position = length(); position < end; ++position)
    batch.positions.push_back(static_cast<int32_t>(position));
  batch.offsets.push_back(static_cast<int32_t>(batch.ids.size()));
  batch.pages.insert(batch.pages.end(), pages_.begin(), pages_.begin() + pages);
  batch.window_offsets.push_back(static_cast<int32_t>(std::ssize(batch.pages) - window_begin_));
  for (int64_t i = window_begin_; i < std::min(window_end_, pages); ++i)
    batch.pages.push_back(cache_->page_info_[pages_[i]].window);
  batch.page_offsets.push_back(static_cast<int32_t>(batch.pages.size()));
  batch.state_slots.push_back(state_);
}

// One long answer or prompt must not push out every other snapshot. So a snapshot that was taken in passing
// is the first to go, once its sequence has a later one.
void KvCache::Sequence::keep_snapshot(bool is_passing) {
  const auto superseded = cache_->snapshots_.find(passing_snapshot_);
  if (superseded != cache_->snapshots_.end()) cache_->states_.demote(superseded->second);
  passing_snapshot_ = 0;
  if (!cache_->snapshots_.try_emplace(prefixes_.back(), state_).second) return;
  cache_->snapshot_prefixes_[state_] = prefixes_.back();
  cache_->states_.set_cached(state_, true);
  if (is_passing) passing_snapshot_ = prefixes_.back();
}

void KvCache::Sequence::append(std::span<const TokenId> tokens) {
  if (tokens.empty()) return;
  if (tokens_.empty()) epoch_ = cache_->epoch_;
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  hold_windows(first_window_page(length()), ceil_div(length(), kPageTokens));
  if (is_stale()) return;
  for (int64_t full = std::ssize(prefixes_); full < length() / kPageTokens; ++full) {
    const auto first = tokens_.begin() + full * kPageTokens;
    prefixes_.push_back(cache_->remember(pages_[full], {last_prefix(), {first, first + kPageTokens}}));
  }
  if (cache_->has_states() && length() % kPageTokens == 0)
    keep_snapshot(length() != branch_ && (tokens.size() == 1 || pages_.size() > prefixes_.size() + 1));
}

void KvCache::Sequence::truncate(int64_t length) {
  const bool rolls_back = length < this->length();
  if (rolls_back) tokens_.resize(resume_point(length, 0));
  prefixes_.resize(std::min<size_t>(prefixes_.size(), tokens_.size() / kPageTokens));
  if (rolls_back || tokens_.empty()) {
    hold_snapshot();
    branch_ = passing_snapshot_ = 0;
  }
  const int64_t pages = ceil_div(this->length(), kPageTokens);
  hold_windows(first_window_page(this->length()), pages);
  // From the end, so that a prefix outlives its continuations.
  for (; std::ssize(pages_) > pages; pages_.pop_back()) cache_->release_page(pages_.back());
}

void KvCache::Sequence::reuse_pages(std::span<const TokenId> tokens) {
  if (tokens_.empty()) epoch_ = cache_->epoch_;
  const int64_t had = length();
  if (is_stale() || had != std::ssize(pages_) * kPageTokens) return;
  int64_t found = had;
  for (; found + kPageTokens <= std::ssize(tokens); found += kPageTokens) {
    const std::span<const TokenId> next = tokens.subspan(found, kPageTokens);
    const auto entry = cache_->known_.find({last_prefix(), {next.begin(), next.end()}});
    if (entry == cache_->known_.end()) break;
    pages_.push_back(entry->second.page);
    prefixes_.push_back(entry->second.prefix);
  }
  const int64_t end = resume_point(found, had);
  pages_.resize(end / kPageTokens);
  prefixes_.resize(pages_.size());
  if (found > end) branch_ = found;
  if (end == had) return;
  for (size_t i = had / kPageTokens; i < pages_.size(); ++i) cache_->pages_.hold(pages_[i]);
  tokens_.insert(tokens_.end(), tokens.begin() + had, tokens.begin() + end);
  hold_windows(first_window_page(end), std::ssize(pages_));
  hold_snapshot();
}

}  // namespace lathe
