#include <cmath>

#include "backends/reference/kernels.h"
#include "backends/reference/matrix.h"

namespace lathe::reference {

void run(const RopeTableOp& op, const Args<RopeTableOp>& t) {
  Matrix table(t.table.rows, t.table.cols);
  const int64_t half = table.cols / 2;
  table.each([&](int64_t i, int64_t j) {
    const int64_t position = index_at(t.positions, i), telling = op.telling_row(i, position, op.short_length);
    const bool is_long = !op.long_frequencies.empty() && telling >= 0 && telling < table.rows &&
                         index_at(t.positions, telling) == op.short_length;
    const double angle =
        static_cast<double>(position) * (is_long ? op.long_frequencies : op.frequencies)[j % half];
    table(i, j) = op.scale * (j < half ? std::cos(angle) : std::sin(angle));
  });
  table.store(t.table);
}

void run(const RopeOp& op, const Args<RopeOp>& t) {
  const Matrix x(t.qkv), table(t.table);
  Matrix y = x;
  const int64_t half = table.cols / 2;
  x.each([&](int64_t i, int64_t j) {
    const int64_t pair = j % op.heads.width;
    if (j >= op.heads.value_column(0) || pair >= half) return;
    const double cosine = table(i, pair), sine = table(i, half + pair) * (op.inverse ? -1 : 1);
    y(i, j) = x(i, j) * cosine - x(i, j + half) * sine;
    y(i, j + half) = x(i, j + half) * cosine + x(i, j) * sine;
  });
  y.store(t.y);
}

}  // namespace lathe::reference
