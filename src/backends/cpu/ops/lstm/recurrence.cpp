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

Tensor Buffers::take_packed(const Tensor& weight, Layout layout, const VectorKernels& simd) {
  if (!weight || weight.layout != Layout::plain) return weight;
  const Factor right{weight, layout == Layout::packed};
  const int64_t bytes =
      ceil_div(right.cols(), simd.panel_width) * panel_bytes(simd, right.rows(), DType::f32);
  return {take(1, bytes / 4).data, weight.rows, weight.cols, weight.cols, DType::f32, layout};
}

void pack(Context& c, const Tensor& weight, const Tensor& packed) {
  if (packed.data != weight.data) run(DeriveOp{}, {weight, packed}, c);
}

void multiply_by_panels(const VectorKernels& simd, const Tensor& result, const Tensor& left,
                        const Tensor& packed, bool accumulate) {
  const int64_t step = 4 * simd.panel_width, panel = step * left.cols;
  // A panel at a time, so that it is in L1 for every tile of rows but the first.
  const int64_t piece = result.rows <= 2 ? result.cols : simd.panel_width;
  const auto* panels = static_cast<const char*>(packed.data);
  for (int64_t col = 0; col < result.cols; col += piece, panels += panel) {
    simd.multiply({left.data, left.stride, 1, panels, step, panel, result.row(0) + col, result.stride,
                   result.rows, std::min(piece, result.cols - col), left.cols, accumulate});
  }
}

Ranking::Ranking(const LstmOp& op, const Tensor& offsets, const Tensor& rows, const Tensor& order)
    : offsets_(offsets), rows_(rows), order_(order.row<int32_t>(0)), reverse_(op.reverse) {
  std::iota(order_, order_ + size(), 0);
  std::sort(order_, order_ + size(),
            [&](int32_t a, int32_t b) { return std::pair(length_of(b), a) < std::pair(length_of(a), b); });
}

void Cohort::split(Context& c, const Ranking& ranking, const Tensor& weight_hh,
                   const std::function<void(Cohort&)>& run) {
  if (ranking.size() == 0) return;
  if (!fits_cache(weight_hh.size())) {
    Cohort everyone(c, ranking, 0, ranking.size(), false);
    return run(everyone);
  }
  // Three tiles of rows use each panel of weights well, and more would push their states out of L1.
  constexpr int64_t kMostRanks = 18;
  const int64_t cohorts = round_up(ceil_div(ranking.size(), kMostRanks), c.thread_count());
  c.for_ranges(ranking.size(), ceil_div(ranking.size(), cohorts), [&](int64_t begin, int64_t end, int) {
    Cohort cohort(c, ranking, begin, end - begin, true);
    run(cohort);
  });
}

void Cohort::go_to(int64_t step) {
  while (live_ < size_ && ranking_.length(first_ + live_) > step) ++live_;
  while (live_ > 0 && ranking_.length(first_ + live_ - 1) <= step) --live_;
}

void Cohort::fetch_ahead(int64_t rank, int64_t step, int64_t next_step,
                         std::initializer_list<const Tensor*> tensors) const {
  if (!alone_) return;
  int64_t ahead = rank + 2;  // two cells take about as long as a trip to memory
  if (ahead >= first_ + live_) {
    ahead = std::min(ahead - live_, rank);
    step = next_step;
  }
  if (step < 0 || step >= ranking_.length(ahead)) return;
  const int64_t row = ranking_.row(ahead, step);
  for (const Tensor* tensor : tensors) {
    for (int64_t col = 0; *tensor && col < tensor->cols; col += 16)
      __builtin_prefetch(tensor->row(row) + col);
  }
}

void Cohort::multiply(const Tensor& result, const Tensor& left, const Tensor& weight, bool accumulate) const {
  const Tensor own_result = result.row_range(first_, live_), own_left = left.row_range(first_, live_);
  if (alone_) return multiply_by_panels(c_.simd, own_result, own_left, weight, accumulate);
  cpu::multiply(c_, own_result, {own_left}, {weight, weight.layout == Layout::packed},
                {DType::f32, accumulate});
}

}  // namespace lathe::cpu
