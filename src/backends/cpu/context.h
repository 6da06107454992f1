#pragma once

#include <vector>

#include "backends/cpu/lookahead.h"
#include "backends/cpu/matmul/onednn.h"
#include "backends/cpu/shares.h"
#include "backends/cpu/vector_kernels.h"
#include "core/tensor.h"
#include "core/threads.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace lathe::cpu {

// Subnormal numbers cost some CPUs a hundred cycles each, and softmax tails and small gradients are full of
// them.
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
      : simd(simd), threads_(threads), shares_(threads.size()), scratch_(2 * threads.size() + 1) {}

  int thread_count() const { return threads_.size(); }

  // task(index, thread), handed out in rising order.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    threads_.for_each(count, [&](int64_t index, int thread) {
      [[maybe_unused]] const FlushSubnormals flush;
      task(index, thread);
    });
  }

  // task(begin, end, thread), on the ranges that Shares deals. A thread calls a copy of its own, which may
  // keep state.
  template <class Task>
  void for_shares(int64_t count, int64_t batch, const Task& task) {
    shares_.deal(count, batch);
    for_each(std::min<int64_t>(count, thread_count()), [&](int64_t, int thread) {
      Task own = task;
      for (Shares::Range range = shares_.take(thread); range.begin < range.end; range = shares_.take(thread))
        own(range.begin, range.end, thread);
    });
  }

  // task(begin, end, thread), on pieces that are `grain` long, except the last.
  template <class Task>
  void for_ranges(int64_t count, int64_t grain, const Task& task) {
    const auto piece = [&](int64_t i, int thread) {
      task(i * grain, std::min(count, (i + 1) * grain), thread);
    };
    if (count <= grain) return for_each(count > 0 ? 1 : 0, piece);
    for_shares(ceil_div(count, grain), 1, [&](int64_t i, int64_t, int thread) { piece(i, thread); });
  }

  // task(row), in pieces of about 64 KiB: long enough to pay for handing them out. Where each thread can have
  // one, they all get as many, and so the rows that a product gives them.
  template <class Task>
  void for_rows(const Tensor& rows, const Task& task) {
    int64_t pieces = std::max<int64_t>(ceil_div(rows.size(), 16384), 1);
    if (pieces > thread_count()) pieces = round_up(pieces, thread_count());
    for_ranges(rows.rows, std::max<int64_t>(ceil_div(rows.rows, pieces), 1),
               [&](int64_t begin, int64_t end, int) {
                 for (int64_t row = begin; row < end; ++row) task(row);
               });
  }

  void fetch_when_idle(int thread, const Lookahead::Pieces& weight) const {
    constexpr int64_t kMostBytes = 256 << 10;  // fits in any L2
    const int64_t first = Shares::start(weight.count, thread, thread_count());
    ThreadPool::fetch_while_waiting(weight.first + first * weight.bytes,
                                    std::min(kMostBytes, (weight.count - first) * weight.bytes));
  }

  // A thread's own cache-sized buffer, aligned to a cache line. Valid until that thread asks again.
  float* scratch(int thread, int64_t floats) {
    std::vector<Line>& lines = scratch_[thread];
    if (std::ssize(lines) * 16 < floats) lines.resize(ceil_div(floats, 16));
    return reinterpret_cast<float*>(lines.data());
  }

  // Two more of the kind, for bringing factors into form: one for each thread, and one for all together.
  float* left_scratch(int thread, int64_t floats) { return scratch(thread_count() + thread, floats); }
  float* right_scratch(int64_t floats) { return scratch(2 * thread_count(), floats); }

  const VectorKernels& simd;
  std::unique_ptr<ProductLibrary> library;  // may be null
  float* workspace = nullptr;
  Lookahead lookahead;

 private:
  struct alignas(64) Line {
    float values[16];
  };

  ThreadPool& threads_;
  Shares shares_;
  std::vector<std::vector<Line>> scratch_;
};

inline float* row_or_null(const Tensor& tensor, int64_t row) { return tensor ? tensor.row(row) : nullptr; }
inline int64_t index_at(const Tensor& indices, int64_t row) { return *indices.row<int32_t>(row); }

inline DropoutMask mask_of(const Dropout& dropout, const Tensor& row_keys, int64_t row, int64_t part = 0) {
  return dropout.mask(*row_keys.row<uint32_t>(row), static_cast<uint32_t>(part));
}

}  // namespace lathe::cpu
