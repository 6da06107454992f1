#include <cmath>

#include "backends/cpu/ops/kernels.h"

namespace lathe::cpu {

void run(const SinksBackwardOp&, const Args<SinksBackwardOp>& t, Context& c) {
  const int64_t width = t.y.cols / t.sinks.cols;
  c.for_each(t.sinks.cols, [&](int64_t head, int) {
    double sum = 0;
    for (int64_t row = 0; row < t.y.rows; ++row) {
      sum += std::exp(t.sinks.row(0)[head] - t.logsumexp.row(row)[head]) *
             c.simd.dot(t.y.row(row) + head * width, t.dy.row(row) + head * width, width);
    }
    t.d_sinks.row(0)[head] -= static_cast<float>(sum);
  });
}

}  // namespace lathe::cpu
