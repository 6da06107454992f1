#include "backends/cpu/weight_product.h"

#include "backends/cpu/quantized_weight.h"

namespace lathe::cpu {
namespace {

// A task's rows of the input stay in L2 up to a width of 4,096. A multiple of every tile's height.
constexpr int64_t kTaskRows = 192;
constexpr int64_t kTileMultiple = 12;
// A task should pass over about this many bytes of weights, counted again for each six rows. That takes tens
// of microseconds, and a shorter task spends much of its time waiting for its first weights.
constexpr int64_t kTaskBytes = 512 << 10;
// Rows of a weight that are widened at a time. A multiple of every panel's width.
constexpr int64_t kSlabRows = 512;

// y = x * weight^T, in integers.
void multiply_integers(Context& c, const Tensor& y, const Tensor& x, const Tensor& matrix,
                       const ProductOptions& options) {
  const QuantizedWeight weight(c, matrix);
  auto* inputs = static_cast<InputBlock*>(options.workspace);
  c.for_rows(x, [&](int64_t row) {
    weight.kernels.round_inputs(matrix.dtype, x.row(row), weight.blocks, inputs + row * weight.blocks);
  });

  const int64_t bands = ceil_div(x.rows, kTaskRows),
                band_rows = round_up(ceil_div(x.rows, bands), kTileMultiple);
  const int64_t band_bytes = weight.panels * weight.panel_bytes * ceil_div(std::min(x.rows, band_rows), 6);
  const int64_t parts = std::min(weight.panels, round_up(ceil_div(band_bytes, kTaskBytes), c.thread_count()));
  c.for_each(ceil_div(x.rows, band_rows) * parts, [&](int64_t task, int thread) {
    const int64_t row = task / parts * band_rows, rows = std::min(band_rows, x.rows - row),
                  part = task % parts;
    const int64_t first = weight.panels * part / parts, end = weight.panels * (part + 1) / parts;
    for (int64_t panel = first; panel < end; ++panel) {
      const int64_t col = panel * weight.panel_width;
      weight.kernels.multiply({matrix.dtype, inputs + row * weight.blocks, weight.panel(panel, thread),
                               weight.blocks, y.row(row) + col, y.stride, rows,
                               std::min(weight.panel_width, y.cols - col)});
    }
    const int64_t col = first * weight.panel_width;
    if (options.finish)
      options.finish({row, rows, col, std::min(end * weight.panel_width, y.cols) - col}, thread);
  });
}

// Room for some rows of a weight in f32, transposed.
Tensor slab_of(const Tensor& weight, void* memory) {
  const int64_t rows = std::min(kSlabRows, round_up(weight.rows, kWidestQuantizedPanel));
  return {memory, weight.cols, rows, padded_stride(rows)};
}

// dx = dy * weight. This sum runs across blocks, which have a scale each, so it cannot be done in integers.
void multiply_widened(Context& c, const Tensor& dx, const Tensor& dy, const Tensor& matrix,
                      const ProductOptions& options) {
  const QuantizedWeight weight(c, matrix);
  const Tensor slab = slab_of(matrix, options.workspace);
  for (int64_t first = 0; first < matrix.rows; first += slab.cols) {
    const int64_t rows = std::min(slab.cols, matrix.rows - first);
    c.for_each(ceil_div(rows, weight.panel_width), [&](int64_t i, int thread) {
      weight.kernels.decode(matrix.dtype, weight.panel(first / weight.panel_width + i, thread), weight.blocks,
                            slab.row(0) + i * weight.panel_width, slab.stride);
    });
    ProductOptions part{options.arithmetic, first > 0};
    if (first + rows == matrix.rows) part.finish = options.finish;
    multiply(c, dx, {dy.col_range(first, rows)}, {slab.col_range(0, rows), true}, part);
  }
}

}  // namespace

int64_t weight_product_workspace(const Tensor& a, const Factor& weight) {
  if (!is_quantized(weight.matrix.dtype)) return 0;
  if (weight.transposed) return a.size() / kBlockWidth * int64_t{sizeof(InputBlock)};
  const Tensor slab = slab_of(weight.matrix, nullptr);
  return slab.rows * slab.stride * 4;
}

void multiply_by_weight(Context& c, const Tensor& result, const Tensor& a, const Factor& weight,
                        const ProductOptions& options) {
  if (!is_quantized(weight.matrix.dtype)) return multiply(c, result, {a}, weight, options);
  if (result.size() == 0) return;
  (weight.transposed ? multiply_integers : multiply_widened)(c, result, a, weight.matrix, options);
}

}  // namespace lathe::cpu
