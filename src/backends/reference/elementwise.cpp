#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {

void run(const AddOp&, const Args<AddOp>& t) {
  Matrix y(t.a);
  const Matrix b(t.b);
  y.each([&](int64_t i, int64_t j) { y(i, j) += b(i, j); });
  y.store(t.y);
}

void run(const AccumulateOp&, const Args<AccumulateOp>& t) { Matrix(t.x).add_to(t.total); }

void run(const DropoutOp& op, const Args<DropoutOp>& t) {
  Matrix y(t.x);
  y.each([&](int64_t i, int64_t j) { y(i, j) *= dropout_at(op.dropout, t.row_keys, i, 0, j); });
  y.store(t.y);
}

}  // namespace lathe::reference
