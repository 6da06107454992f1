#pragma once

#include <algorithm>

#include "backends/cpu/matmul/matmul.h"
#include "backends/cpu/ops/lstm/lstm_cells.h"
#include "ops/nn/lstm.h"

// What the LSTM's forward and backward loops share.
namespace lathe::cpu {

const CellKernels& cell_kernels(const VectorKernels& simd);

// Hands out f32 matrices from a workspace. Without one it only adds up their sizes.
class Buffers {
 public:
  explicit Buffers(float* workspace) : base_(workspace) {}

  Tensor take(int64_t rows, int64_t cols) {
    const Tensor matrix{base_ ? base_ + used_ : nullptr, rows, cols, padded_stride(cols)};
    used_ += rows * matrix.stride;
    return matrix;
  }
  // The weight itself if it is packed or absent, else room for pack() to fill.
  Tensor take_packed(const Tensor& weight, Layout layout, const VectorKernels& simd);
  int64_t bytes() const { return 4 * used_; }

 private:
  float* base_;
  int64_t used_ = 0;
};

void pack(Context& c, const Tensor& weight, const Tensor& packed);

// On the calling thread: result = left * a weight or its transpose, whichever it is packed for in f32.
void multiply_by_panels(const VectorKernels& simd, const Tensor& result, const Tensor& left,
                        const Tensor& packed, bool accumulate);

// `from` may be null, for zeros.
inline void copy_row(const float* from, int64_t count, float* to) {
  from ? std::copy_n(from, count, to) : std::fill_n(to, count, 0.0f);
}

// The sequences of a batch, ranked by falling length, so that those still running at a step are neighbours.
class Ranking {
 public:
  // `order` is room for an index of each sequence.
  Ranking(const LstmOp& op, const Tensor& offsets, const Tensor& rows, const Tensor& order);

  int64_t size() const { return offsets_.rows - 1; }
  int64_t sequence(int64_t rank) const { return order_[rank]; }
  int64_t length(int64_t rank) const { return length_of(order_[rank]); }
  int64_t row(int64_t rank, int64_t step) const {
    const int64_t s = order_[rank];
    const int64_t token = reverse_ ? index_at(offsets_, s + 1) - 1 - step : index_at(offsets_, s) + step;
    return rows_ ? index_at(rows_, token) : token;
  }

 private:
  int64_t length_of(int64_t s) const { return index_at(offsets_, s + 1) - index_at(offsets_, s); }

  Tensor offsets_, rows_;
  int32_t* order_;
  bool reverse_;
};

// Ranks that take their steps together. If the recurrent weights fit a core's cache, each thread has its own
// cohorts and never waits. If not, there is one cohort, and the threads share the hidden units of each step,
// so that each reads only a part of the weights.
class Cohort {
 public:
  // Calls run(cohort) for each.
  static void split(Context& c, const Ranking& ranking, const Tensor& weight_hh,
                    const std::function<void(Cohort&)>& run);

  int64_t steps() const { return ranking_.length(first_); }
  // Narrows what follows to the ranks that have this step.
  void go_to(int64_t step);

  // task(rank)
  template <class Task>
  void each(const Task& task) const {
    const auto some = [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) task(first_ + i);
    };
    alone_ ? some(0, live_, 0) : c_.for_ranges(live_, kRanksPerTask, some);
  }

  // Fetches the rows that each() will come to soon after `rank`, in this step or else in `next_step`. Each
  // sequence is a stream of its own, and there are more of them than the CPU follows. Fetching a whole step
  // ahead fails, as sequences of one length lie on the same cache sets.
  void fetch_ahead(int64_t rank, int64_t step, int64_t next_step,
                   std::initializer_list<const Tensor*> tensors) const;

  // As multiply_by_panels(). `result` and `left` have a row for each rank.
  void multiply(const Tensor& result, const Tensor& left, const Tensor& weight,
                bool accumulate = false) const;

 private:
  static constexpr int64_t kRanksPerTask = 4;

  Cohort(Context& c, const Ranking& ranking, int64_t first, int64_t size, bool alone)
      : c_(c), ranking_(ranking), first_(first), size_(size), live_(size), alone_(alone) {}

  Context& c_;
  const Ranking& ranking_;
  int64_t first_, size_, live_;
  bool alone_;
};

// Whether a matrix stays in a core's L2 cache beside what streams past it.
inline bool fits_cache(int64_t floats) { return floats <= 128 << 10; }

}  // namespace lathe::cpu
