#include "ops/parallel/split_loss.h"

#include <cmath>

#include "backends/conformance.h"

namespace lathe {
namespace {

TEST_P(Conformance, SplitLoss) {
  struct Shape {
    int64_t rows, cols, ranks;
    float temperature, cap;
    bool gradients;
  };
  for (const Shape& s : {Shape{5, 7, 3, 1, 0, true},
                         {3, 2051, 2, 0.8f, 0, true},
                         {9, 131, 4, 1.5f, 9, true},
                         {4, 64, 2, 0.05f, 0, false},
                         {0, 16, 2, 1, 0, true}}) {
    // A log-probability is off by an epsilon of the logits, which reach about 8 over the temperature.
    const double tolerance = (16 / s.temperature + 4 * std::sqrt(static_cast<double>(s.cols))) * 0x1p-23;
    // This is rank 1, so targets lie before, in and after its tokens.
    const LogitStatsOp op{s.cols, s.temperature};
    const Operand *logits = floats(s.rows, s.cols, 2), *targets = random_indices(s.rows, s.ranks * s.cols);
    check(op, {logits, targets, output(s.rows, LogitStatsOp::kColumns, Operand::Role::f32)}, tolerance);

    Operand stats = *floats(s.ranks * s.rows, LogitStatsOp::kColumns);
    for (int64_t i = 0; i < stats.rows; ++i) {
      stats.values[3 * i] = 8 + stats.values[3 * i] / 4;
      stats.values[3 * i + 1] = 1 + std::abs(stats.values[3 * i + 1]);
    }
    check(LogitLossOp{op, s.cap},
          {logits, targets, keep(stats), s.gradients ? floats(s.rows, 1, 0.25f) : nullptr,
           output(s.rows, 1, Operand::Role::f32), s.gradients ? output(s.rows, s.cols) : nullptr},
          tolerance);
  }
}

}  // namespace
}  // namespace lathe
