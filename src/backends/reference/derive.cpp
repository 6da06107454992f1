#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {

void run(const DeriveOp&, const Args<DeriveOp>& t) {
  if (is_fp8(t.copy.dtype)) return run(Fp8CastOp{}, {t.weight, fp8_parts(t.copy)});
  Matrix(t.weight).store(t.copy);
}

}  // namespace lathe::reference
