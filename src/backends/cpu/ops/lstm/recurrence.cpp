#include "backends/cpu/ops/lstm/recurrence.h"

#include <numeric>

#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

// clang-format off
namespace portable { extern const CellKernels kCellKernels; }
namespace avx2 { extern const CellKernels kCellKernels; }
namespace avx512 { extern const CellKernels kCellKernels; }
// clang-format on

const CellKernels& cell_kernels([[maybe_unused]] const VectorKernels& simd) {
#if defined(__x86_64__)
  if (std::string_view(simd.name).starts_with("avx512")) return avx512::kCellKernels;
  if (std::string_view(simd.name).starts_with("avx2")) return avx2::kCellKernels;
#endif
  return portable::kCellKernels;
}

Tensor WorkspaceAllocator::take_packed(const Tensor& weight, Layout layout, const VectorKernels& simd) {
  if (!weight || weight.layout != Layout::plain) return weight;
  const MatmulOperand right{weight, layout == Layout::packed};
  const int64_t bytes =
      ceil_div(right.cols(), simd.panel_width) * panel_bytes(simd, right.rows(), DType::f32);
  return {take(1, bytes / 4).data, weight.rows, weight.cols, weight.cols, DType::f32, layout};
}

void pack(Context& c, const Tensor& weight, const Tensor& packed) {
  if (packed.data != weight.data) run(DeriveOp{}, {weight, packed}, c);
}

void matmul_packed(const VectorKernels& simd, const Tensor& result, const Tensor& left, const Tensor& packed,
                   bool accumulate) {
  const int64_t step = 4 * simd.panel_width, panel = step * left.cols;
  // A panel at a time, so that it is in L1 for every tile of rows but the first.
  const int64_t chunk = result.rows <= 2 ? result.cols : simd.panel_width;
  const auto* panels = static_cast<const char*>(packed.data);
  for (int64_t col = 0; col < result.cols; col += chunk, panels += panel) {
    simd.matmul({left.data, left.stride, 1, panels, step, panel, result.row(0) + col, result.stride,
                 result.rows, std::min(chunk, result.cols - col), left.cols, accumulate});
  }
}

SortedSequences::SortedSequences(const LstmOp& op, const Tensor& offsets, const Tensor& rows,
                                 const Tensor& order)
    : offsets_(offsets), rows_(rows), order_(order.row<int32_t>(0)), reverse_(op.reverse) {
  std::iota(order_, order_ + size(), 0);
  std::sort(order_, order_ + size(),
            [&](int32_t a, int32_t b) { return std::pair(length_of(b), a) < std::pair(length_of(a), b); });
}

void SequenceGroup::split(Context& c, const SortedSequences& sorted, const Tensor& weight_hh,
                          const std::function<void(SequenceGroup&)>& run) {
  if (sorted.size() == 0) return;
  if (!fits_cache(weight_hh.size())) {
    SequenceGroup whole_batch(c, sorted, 0, sorted.size(), false);
    return run(whole_batch);
  }
  // Three tiles of rows use each panel of weights well, and more would push their states out of L1.
  constexpr int64_t kMaxGroupSize = 18;
  const int64_t groups = round_up(ceil_div(sorted.size(), kMaxGroupSize), c.thread_count());
  c.for_ranges(sorted.size(), ceil_div(sorted.size(), groups), [&](int64_t begin, int64_t end, int) {
    SequenceGroup group(c, sorted, begin, end - begin, true);
    run(group);
  });
}

void SequenceGroup::go_to(int64_t step) {
  while (live_ < size_ && sorted_.length(first_ + live_) > step) ++live_;
  while (live_ > 0 && sorted_.length(first_ + live_ - 1) <= step) --live_;
}

void SequenceGroup::prefetch_ahead(int64_t slot, int64_t step, int64_t next_step,
                                   std::initializer_list<const Tensor*> tensors) const {
  if (!serial_) return;
  int64_t ahead = slot + 2;  // two cells cover the latency of memory
  if (ahead >= first_ + live_) {
    ahead = std::min(ahead - live_, slot);
    step = next_step;
  }
  if (step < 0 || step >= sorted_.length(ahead)) return;
  const int64_t row = sorted_.row(ahead, step);
  for (const Tensor* tensor : tensors) {
    for (int64_t col = 0; *tensor && col < tensor->cols; col += 16)
      __builtin_prefetch(tensor->row(row) + col);
  }
}

void SequenceGroup::matmul(const Tensor& result, const Tensor& left, const Tensor& weight,
                           bool accumulate) const {
  const Tensor own_result = result.row_range(first_, live_), own_left = left.row_range(first_, live_);
  if (serial_) return matmul_packed(c_.simd, own_result, own_left, weight, accumulate);
  cpu::matmul(c_, own_result, {own_left}, {weight, weight.layout == Layout::packed},
              {DType::f32, accumulate});
}

}  // namespace lathe::cpu
