#pragma once

#include <span>
#include <vector>

#include "backends/cpu/matmul/onednn.h"
#include "backends/cpu/stages.h"
#include "backends/cpu/vector_kernels.h"
#include "backends/cpu/weight_prefetcher.h"
#include "backends/cpu/work_stealing.h"
#include "core/tensor.h"
#include "core/threads.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace lathe::cpu {

// Sets FTZ and DAZ. Subnormal numbers cost some CPUs a hundred cycles each, and softmax tails and small
// gradients are full of them.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

// What a kernel works with. Kernels split their work so that results do not depend on the number of threads.
class Context {
 public:
  Context(ThreadPool& threads, const VectorKernels& simd)
      : simd(simd),
        threads_(threads),
        scheduler_(threads.size()),
        runner_(threads, scheduler_),
        scratch_(2 * threads.size() + 1) {}

  int thread_count() const { return threads_.size(); }

  // task(index, thread), handed out in rising order from one counter. For long tasks of unequal size.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    threads_.for_each(count, [&](int64_t index, int thread) {
      [[maybe_unused]] const FlushSubnormals flush;
      task(index, thread);
    });
  }

  // task(begin, end, thread), with work stealing. Each thread calls its own copy of `task`, which may keep
  // state.
  template <class Task>
  void for_work_stealing(int64_t count, int64_t batch, const Task& task) {
    if (count == 0) return;
    const WorkStealing::Loop loop{count, batch};
    const auto next_task = [&](Task& own, int thread) {
      const WorkStealing::Range range = scheduler_.take(loop, thread);
      if (range.begin < range.end) own(range.begin, range.end, thread);
      return range.begin < range.end;
    };
    scheduler_.reset();
    if (threads_.simulator()) {
      std::vector<Task> own(thread_count(), task);
      return threads_.simulator()([&](int thread) { return next_task(own[thread], thread); });
    }
    threads_.parallel(count, [&](int thread) {
      [[maybe_unused]] const FlushSubnormals flush;
      for (Task own = task; next_task(own, thread);) {
      }
    });
  }

  // One stage, as a loop of its own.
  void run(const Stage& stage) {
    for_work_stealing(stage.tasks, stage.batch, std::cref(stage.run));
    [[maybe_unused]] const FlushSubnormals flush;
    if (stage.finish) stage.finish();
  }

  // All of them in one parallel region. Each must have a task.
  void run(std::span<const Stage> stages) {
    if (threads_.simulator()) {
      for (const Stage& stage : stages) run(stage);
      return;
    }
    runner_.begin(stages);
    threads_.parallel(stages.empty() ? 0 : thread_count(), [&](int thread) {
      [[maybe_unused]] const FlushSubnormals flush;
      runner_.work(thread);
    });
  }

  // A multiple of `unit`, up to `most`, that cuts `count` into chunks for all threads. Only for loops whose
  // results do not depend on the cut.
  int64_t grain(int64_t count, int64_t most, int64_t unit) const {
    const int64_t chunks = round_up(std::max<int64_t>(ceil_div(count, most), 1), thread_count());
    return std::max(round_up(ceil_div(count, chunks), unit), unit);
  }

  // task(begin, end, thread), on chunks that are `grain` long, except the last.
  template <class Task>
  void for_ranges(int64_t count, int64_t grain, const Task& task) {
    const auto chunk = [&](int64_t i, int thread) {
      task(i * grain, std::min(count, (i + 1) * grain), thread);
    };
    if (count <= grain) return for_each(count > 0 ? 1 : 0, chunk);
    for_work_stealing(ceil_div(count, grain), 1, [&](int64_t i, int64_t, int thread) { chunk(i, thread); });
  }

  // task(row), in chunks of about 64 KiB, or down to 16 KiB if threads would be idle, which still pays for
  // scheduling them. If there are more chunks than threads, every thread gets the same number, and so the
  // same rows as in a matmul.
  template <class Task>
  void for_rows(const Tensor& rows, const Task& task) {
    int64_t chunks =
        std::max(ceil_div(rows.size(), 16384), std::clamp<int64_t>(rows.size() / 4096, 1, thread_count()));
    if (chunks > thread_count()) chunks = round_up(chunks, thread_count());
    for_ranges(rows.rows, std::max<int64_t>(ceil_div(rows.rows, chunks), 1),
               [&](int64_t begin, int64_t end, int) {
                 for (int64_t row = begin; row < end; ++row) task(row);
               });
  }

  void prefetch_when_idle(int thread, const WeightPrefetcher::Chunks& weight) const {
    constexpr int64_t kMaxBytes = 256 << 10;  // fits in any L2
    const int64_t first = ThreadPool::share_start(weight.count, thread, thread_count());
    ThreadPool::fetch_while_waiting(weight.first + first * weight.bytes,
                                    std::min(kMaxBytes, (weight.count - first) * weight.bytes));
  }

  // A thread's own cache-sized buffer, aligned to a cache line. Valid until that thread asks again.
  float* scratch(int thread, int64_t floats) {
    std::vector<Line>& lines = scratch_[thread];
    if (std::ssize(lines) * 16 < floats) lines.resize(ceil_div(floats, 16));
    return reinterpret_cast<float*>(lines.data());
  }

  // Two more such buffers, for packing matmul operands: A's is per thread, and B's is shared.
  float* left_scratch(int thread, int64_t floats) { return scratch(thread_count() + thread, floats); }
  float* right_scratch(int64_t floats) { return scratch(2 * thread_count(), floats); }

  const VectorKernels& simd;
  std::unique_ptr<MatmulLibrary> library;  // may be null
  float* workspace = nullptr;
  WeightPrefetcher prefetcher;

 private:
  struct alignas(64) Line {
    float values[16];
  };

  ThreadPool& threads_;
  WorkStealing scheduler_;
  StageRunner runner_;
  std::vector<std::vector<Line>> scratch_;
};

inline float* row_or_null(const Tensor& tensor, int64_t row) { return tensor ? tensor.row(row) : nullptr; }
inline int64_t index_at(const Tensor& indices, int64_t row) { return *indices.row<int32_t>(row); }

inline DropoutMask mask_of(const Dropout& dropout, const Tensor& row_keys, int64_t row, int64_t part = 0) {
  return dropout.mask(*row_keys.row<uint32_t>(row), static_cast<uint32_t>(part));
}

}  // namespace lathe::cpu
