#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {

void run(const GatherColumnsOp& op, const Args<GatherColumnsOp>& t) {
  const Matrix a(t.a), b(t.b);
  Matrix y = t.base ? Matrix(t.base) : Matrix(t.y.rows, t.y.cols);
  for (const ColumnMove& m : op.moves) {
    for (int64_t i = 0; i < y.rows; ++i) {
      for (int64_t k = 0; k < m.count; ++k) {
        for (int64_t j = 0; j < m.width; ++j)
          y(i, m.to + k * m.to_step + j) += (m.from_b ? b : a)(i, m.from + k * m.from_step + j);
      }
    }
  }
  y.store(t.y);
}

}  // namespace lathe::reference
