#pragma once

#include <algorithm>

#include "backends/cpu/matmul/matmul.h"
#include "backends/cpu/ops/lstm/lstm_cells.h"
#include "ops/nn/lstm.h"

// What the LSTM's forward and backward loops share.
namespace lathe::cpu {

const CellKernels& cell_kernels(const VectorKernels& simd);

// A bump allocator of f32 matrices. Without a workspace it only adds up their sizes.
class WorkspaceAllocator {
 public:
  explicit WorkspaceAllocator(float* workspace) : base_(workspace) {}

  Tensor take(int64_t rows, int64_t cols) {
    const Tensor matrix{base_ ? base_ + used_ : nullptr, rows, cols, padded_stride(cols)};
    used_ += rows * matrix.stride;
    return matrix;
  }
  // The weight itself if it is packed or absent, else a buffer for pack() to fill.
  Tensor take_packed(const Tensor& weight, Layout layout, const VectorKernels& simd);
  int64_t bytes() const { return 4 * used_; }

 private:
  float* base_;
  int64_t used_ = 0;
};

void pack(Context& c, const Tensor& weight, const Tensor& packed);

// On the calling thread: result = left * a weight or its transpose, whichever it is packed for in f32.
void matmul_packed(const VectorKernels& simd, const Tensor& result, const Tensor& left, const Tensor& packed,
                   bool accumulate);

// `from` may be null, for zeros.
inline void copy_row(const float* from, int64_t count, float* to) {
  from ? std::copy_n(from, count, to) : std::fill_n(to, count, 0.0f);
}

// The sequences of a batch, longest first as in PyTorch's PackedSequence, so that those still running at a
// step are contiguous. A slot is an index into this order.
class SortedSequences {
 public:
  // `order` is a buffer for an index of each sequence.
  SortedSequences(const LstmOp& op, const Tensor& offsets, const Tensor& rows, const Tensor& order);

  int64_t size() const { return offsets_.rows - 1; }
  int64_t sequence(int64_t slot) const { return order_[slot]; }
  int64_t length(int64_t slot) const { return length_of(order_[slot]); }
  int64_t row(int64_t slot, int64_t step) const {
    const int64_t s = order_[slot];
    const int64_t token = reverse_ ? index_at(offsets_, s + 1) - 1 - step : index_at(offsets_, s) + step;
    return rows_ ? index_at(rows_, token) : token;
  }

 private:
  int64_t length_of(int64_t s) const { return index_at(offsets_, s + 1) - index_at(offsets_, s); }

  Tensor offsets_, rows_;
  int32_t* order_;
  bool reverse_;
};

// Sequences that take their steps together. If the recurrent weights fit a core's cache, each thread has its
// own groups and never waits. Otherwise there is one group, and the threads divide the hidden units of each
// step, so that each reads only a part of the weights.
class SequenceGroup {
 public:
  // Calls run(group) for each.
  static void split(Context& c, const SortedSequences& sorted, const Tensor& weight_hh,
                    const std::function<void(SequenceGroup&)>& run);

  int64_t steps() const { return sorted_.length(first_); }
  // Restricts later calls to the sequences that have this step.
  void go_to(int64_t step);

  // task(slot)
  template <class Task>
  void each(const Task& task) const {
    const auto some = [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) task(first_ + i);
    };
    serial_ ? some(0, live_, 0) : c_.for_ranges(live_, kSlotsPerTask, some);
  }

  // Prefetches the rows that each() reaches soon after `slot`, in this step or else in `next_step`. Each
  // sequence is a separate stream, and there are more than the hardware prefetcher tracks. Prefetching a
  // whole step ahead fails, because sequences of equal length map to the same cache sets.
  void prefetch_ahead(int64_t slot, int64_t step, int64_t next_step,
                      std::initializer_list<const Tensor*> tensors) const;

  // As matmul_packed(). `result` and `left` have a row for each slot.
  void matmul(const Tensor& result, const Tensor& left, const Tensor& weight, bool accumulate = false) const;

 private:
  static constexpr int64_t kSlotsPerTask = 4;

  SequenceGroup(Context& c, const SortedSequences& sorted, int64_t first, int64_t size, bool serial)
      : c_(c), sorted_(sorted), first_(first), size_(size), live_(size), serial_(serial) {}

  Context& c_;
  const SortedSequences& sorted_;
  int64_t first_, size_, live_;
  bool serial_;
};

// Whether a matrix stays in a core's L2 cache beside what streams past it.
inline bool fits_cache(int64_t floats) { return floats <= 128 << 10; }

}  // namespace lathe::cpu
