#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/ops/kernels.h"

namespace lathe::cuda {
namespace {

// They are passed as a kernel parameter.
struct ColumnMoves {
  ColumnMove moves[GatherColumnsOp::kMaxMoves];
  int count = 0;
};

template <class T>
__global__ void gather_columns_kernel(Packs packs, const __grid_constant__ ColumnMoves list, View<T> a,
                                      View<T> b, View<T> base, View<T> y) {
  pdl_release_and_wait();
  const Packs::Position p = packs.mine();
  if (p.count == 0) return;
  Floats sum = base ? load(base.at(p.row, p.col), p.count) : Floats{};
  for (int k = 0; k < list.count; ++k) {
    const ColumnMove& m = list.moves[k];
    const T* from = (m.from_b ? b : a).at(p.row, m.from);
    const auto step = static_cast<int>(m.to_step), first = static_cast<int>(p.col - m.to);
    if (first <= -kPack || first >= m.count * step) continue;
    if (first >= 0 && first % step + kPack <= m.width) {
      const Floats terms = load(from + first / step * m.from_step + first % step, kPack);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum[i] += terms[i];
      continue;
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const int at = first + i;
      if (at >= 0 && at / step < m.count && at % step < m.width)
        sum[i] += widen(from[at / step * m.from_step + at % step]);
    }
  }
  store(y.at(p.row, p.col), p.count, sum);
}

}  // namespace

void run(const GatherColumnsOp& op, const Args<GatherColumnsOp>& t, Context& c) {
  require_at_most(std::ssize(op.moves), GatherColumnsOp::kMaxMoves, "ranges of columns at once");
  ColumnMoves list;
  for (const ColumnMove& move : op.moves) list.moves[list.count++] = move;
  const Packs packs(t.y.rows, t.y.cols);
  with_type(t.y.dtype, [&]<class T>(T) {
    launch(c, gather_columns_kernel<T>, packs.grid().with_pdl(), packs, list, t.a, t.b, t.base, t.y);
  });
}

}  // namespace lathe::cuda
