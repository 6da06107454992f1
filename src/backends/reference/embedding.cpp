#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {

void run(const EmbeddingOp&, const Args<EmbeddingOp>& t) {
  for (int64_t i = 0; i < t.y.rows; ++i) Matrix(t.table, index_at(t.ids, i), 1).store(t.y.row_range(i, 1));
}

void run(const EmbeddingBackwardOp&, const Args<EmbeddingBackwardOp>& t) {
  const Matrix dy(t.dy);
  Matrix d_table(t.d_table);
  dy.each([&](int64_t i, int64_t j) { d_table(index_at(t.ids, i), j) += dy(i, j); });
  d_table.store(t.d_table);
}

void run(const ScatterRowsOp&, const Args<ScatterRowsOp>& t) {
  const Matrix x(t.x);
  Matrix y(t.y.rows, t.y.cols);
  x.each([&](int64_t i, int64_t j) { y(index_at(t.rows, i), j) = x(i, j); });
  y.store(t.y);
}

}  // namespace lathe::reference
