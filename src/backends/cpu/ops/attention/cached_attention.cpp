#include <atomic>
#include <memory>

#include "backends/cpu/ops/attention/cache_pages.h"
#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {
namespace {

// The tasks of one CachedAttentionOp. Making them reads neither qkv nor the cache.
class PagedAttention {
 public:
  PagedAttention(const CachedAttentionOp& op, const Args<CachedAttentionOp>& t, Context& c)
      : op_(op.attention),
        is_int8_(op.is_int8),
        t_{.qkv = t.qkv, .y = t.y, .sinks = t.sinks},
        c_(c),
        pages_(op, t),
        spans_(spans_of(op_.heads, op_.heads.key_value, span_tokens(op_.heads, t.qkv.rows, c.thread_count()),
                        t.offsets, t.positions, {})) {
    // A span reads what earlier spans of its sequence write. Where there are none, one task does both.
    const auto is_first = [&](const Span& span) { return span.row == index_at(t.offsets, span.sequence); };
    if (!op.reads_only() && !std::ranges::all_of(spans_, is_first)) plan_writes(t);
    plan_tasks();
  }

  int64_t writes() const { return std::ssize(writes_); }
  int64_t tasks() const { return std::ssize(tasks_); }

  void write(int64_t index, int thread) const {
    pages_.write(c_, thread, writes_[index], writes_[index].end_tile() - 1);
  }

  void attend(int64_t index, int thread) {
    const Task& task = tasks_[index];
    const Span& span = spans_[task.span];
    const bool is_split = task.splits > 1;
    SpanAttention attention(c_, thread, op_, t_, span, is_int8_, is_split ? &parts_[task.part] : nullptr);
    for (int64_t tile = task.first_tile; tile < task.end_tile; ++tile) {
      if (writes_.empty()) pages_.write(c_, thread, span, tile);
      attention.add(tile, pages_.read(c_, thread, span, tile), tile_after(index, tile));
    }
    const SoftmaxRows& softmax = attention.finish();
    if (!is_split) return write_attention(c_.simd, t_, span, softmax);
    // Whichever split ends last merges them all, in order.
    if (++finished_[task.span] % task.splits == 0) merge(task);
  }

 private:
  struct Task {
    int64_t span, first_tile, end_tile;
    int64_t splits = 1;                // of its span
    int64_t first_part = 0, part = 0;  // where the softmaxes of the first split and of this one lie in parts_
  };

  // One for each page and head, since two values of a page may share a word.
  void plan_writes(const Args<CachedAttentionOp>& t) {
    for (const Span& all : spans_of(op_.heads, op_.heads.key_value, t.qkv.rows, t.offsets, t.positions, {})) {
      for (Span page = all; page.position < all.end_key(); page.position += page.tokens) {
        page.row = all.row_of_key(page.position);
        page.tokens = std::min(kTileKeys - page.position % kTileKeys, all.end_key() - page.position);
        writes_.push_back(page);
      }
    }
  }

  // A span is split if it is more than half of a thread's share of the work.
  void plan_tasks() {
    constexpr int64_t kMostPartFloats = 4 << 20;
    const auto work_of = [&](const Span& span) {
      return span.tokens * (span.end_tile() - span.first_tile(op_));
    };
    const int64_t threads = c_.thread_count();
    int64_t work = 0, floats = 0;
    for (const Span& span : spans_) work += work_of(span);
    tasks_.reserve(spans_.size());
    for (int64_t s = 0; s < std::ssize(spans_); ++s) {
      const Span& span = spans_[s];
      const int64_t first = span.first_tile(op_), end = span.end_tile();
      const int64_t splits = ceil_div(end, kSplitTiles) - first / kSplitTiles,
                    size = softmax_floats(c_.simd, span, op_.heads.width);
      if (threads == 1 || splits == 1 || 2 * threads * work_of(span) <= work ||
          floats + splits * size > kMostPartFloats) {
        tasks_.push_back({s, first, end});
        continue;
      }
      for (int64_t i = 0, tile = first / kSplitTiles * kSplitTiles; i < splits; ++i, tile += kSplitTiles) {
        tasks_.push_back(
            {s, std::max(tile, first), std::min(tile + kSplitTiles, end), splits, floats, floats + i * size});
      }
      floats += splits * size;
    }
    if (floats == 0) return;
    parts_ = std::make_unique_for_overwrite<float[]>(floats);
    finished_ = std::vector<std::atomic<int64_t>>(spans_.size());
  }

  // Decoding is memory-bound, so each tile is prefetched during the one before it, even across tasks.
  NextTile tile_after(int64_t index, int64_t tile) const {
    if (tile + 1 < tasks_[index].end_tile) return pages_.hint(spans_[tasks_[index].span], tile + 1);
    if (++index == tasks()) return {};
    return pages_.hint(spans_[tasks_[index].span], tasks_[index].first_tile);
  }

  void merge(const Task& task) const {
    const Span& span = spans_[task.span];
    const int64_t width = op_.heads.width, size = softmax_floats(c_.simd, span, width);
    const auto part = [&](int64_t i) {
      return softmax_at(c_.simd, span, width, &parts_[task.first_part + i * size]);
    };
    for (int64_t i = 1; i < task.splits; ++i) c_.simd.merge_softmax(part(i), span.rows(), part(0));
    write_attention(c_.simd, t_, span, part(0));
  }

  const AttentionOp& op_;
  const bool is_int8_;
  const Args<AttentionOp> t_;
  Context& c_;
  const CachePages pages_;
  const std::vector<Span> spans_;
  std::vector<Span> writes_;
  std::vector<Task> tasks_;
  std::unique_ptr<float[]> parts_;
  std::vector<std::atomic<int64_t>> finished_;  // splits, by span
};

}  // namespace

std::vector<Stage> stages(const CachedAttentionOp& op, const Args<CachedAttentionOp>& t, Context& c) {
  const auto all = std::make_shared<PagedAttention>(op, t, c);
  std::vector<Stage> result;
  if (all->writes() > 0)
    result.push_back({all->writes(), [all](int64_t task, int64_t, int thread) { all->write(task, thread); }});
  if (all->tasks() > 0)
    result.push_back({all->tasks(), [all](int64_t task, int64_t, int thread) { all->attend(task, thread); }});
  return result;
}

void run(const CachedAttentionOp& op, const Args<CachedAttentionOp>& t, Context& c) {
  for (const Stage& stage : stages(op, t, c)) c.run(stage);
}

}  // namespace lathe::cpu
