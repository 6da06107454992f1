#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.h"

namespace lathe::reference {

void run(const ClampedSwigluOp& op, const Args<ClampedSwigluOp>& t) {
  const Matrix x(t.x);
  const double limit = op.limit;
  Matrix y(t.y.rows, t.y.cols);
  y.each([&](int64_t i, int64_t j) {
    const double gate = std::min(x(i, 2 * j), limit), up = std::clamp(x(i, 2 * j + 1), -limit, limit);
    y(i, j) = (up + 1) * gate / (1 + std::exp(-op.alpha * gate));
  });
  y.store(t.y);
}

void run(const ClampedSwigluBackwardOp& op, const Args<ClampedSwigluBackwardOp>& t) {
  const Matrix x(t.x), dy(t.dy);
  const double alpha = op.forward.alpha, limit = op.forward.limit;
  Matrix dx(x.rows, x.cols);
  dy.each([&](int64_t i, int64_t j) {
    const double gate = std::min(x(i, 2 * j), limit), up = std::clamp(x(i, 2 * j + 1), -limit, limit);
    const double sigmoid = 1 / (1 + std::exp(-alpha * gate));
    if (gate == x(i, 2 * j))
      dx(i, 2 * j) = dy(i, j) * (up + 1) * sigmoid * (1 + alpha * gate * (1 - sigmoid));
    if (up == x(i, 2 * j + 1)) dx(i, 2 * j + 1) = dy(i, j) * gate * sigmoid;
  });
  dx.store(t.dx);
}

}  // namespace lathe::reference
