#include "backends/cpu/matmul/weight_matmul.h"

#include "backends/cpu/matmul/quantized_weight.h"

namespace lathe::cpu {
namespace {

// A band of the input's rows stays in L2 up to a width of 4,096.
constexpr int64_t kBandRows = 192;
// Of every tile's height.
constexpr int64_t kTileMultiple = 12;
// Panels that a thread takes at a time. With one row, a panel can take less than a microsecond.
constexpr int64_t kPanelsTaken = 4;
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

  const int64_t bands = ceil_div(x.rows, kBandRows),
                band_rows = round_up(ceil_div(x.rows, bands), kTileMultiple);
  const Lookahead::Pieces next = y.rows <= kFewRows ? c.lookahead.after(matrix) : Lookahead::Pieces{};
  const auto multiply_panel = [&](int64_t row, int64_t panel, int thread) {
    const int64_t col = panel * weight.panel_width;
    const Block block{row, std::min(band_rows, y.rows - row), col,
                      std::min(weight.panel_width, y.cols - col)};
    weight.kernels.multiply({matrix.dtype, inputs + row * weight.blocks, weight.panel(panel, thread),
                             weight.blocks, y.row(row) + col, y.stride, block.rows, block.cols});
    if (options.finish) options.finish(block, thread);
  };
  // A thread's panels follow one another in memory, which the kernel's prefetching counts on.
  c.for_shares(ceil_div(x.rows, band_rows) * weight.panels, kPanelsTaken,
               [&](int64_t begin, int64_t end, int thread) {
                 c.fetch_when_idle(thread, next);
                 for (int64_t i = begin; i < end; ++i)
                   multiply_panel(i / weight.panels * band_rows, i % weight.panels, thread);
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
    ProductOptions part{options.compute_dtype, first > 0};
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

Lookahead::Pieces pieces_of(Context& c, const Tensor& weight) {
  if (weight.layout != Layout::packed) return {};
  const auto* first = static_cast<const char*>(weight.data);
  if (is_quantized(weight.dtype)) {
    const QuantizedWeight quantized(c, weight);
    return {first, quantized.panels, quantized.panel_bytes};
  }
  return {first, weight.rows / kBlockCols,
          kBlockCols / c.simd.panel_width * panel_bytes(c.simd, weight.cols, weight.dtype)};
}

void multiply_by_weight(Context& c, const Tensor& result, const Tensor& a, const Factor& weight,
                        const ProductOptions& options) {
  if (!is_quantized(weight.matrix.dtype)) return multiply(c, result, {a}, weight, options);
  if (result.size() == 0) return;
  (weight.transposed ? multiply_integers : multiply_widened)(c, result, a, weight.matrix, options);
}

}  // namespace lathe::cpu
