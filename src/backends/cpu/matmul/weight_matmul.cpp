#include "backends/cpu/matmul/weight_matmul.h"

#include "backends/cpu/matmul/block_matmul.h"
#include "backends/cpu/matmul/block_weight.h"
#include "backends/cpu/matmul/quantized_weight.h"

namespace lathe::cpu {
namespace {

// From this many rows on, it pays to unpack each panel once for all of them.
constexpr int64_t kTiledRows = 48;
// Panels that a thread takes at a time. With one row, a panel can take less than a microsecond.
constexpr int64_t kPanelsPerTask = 4;
// Rows of a weight that are dequantized at a time. A multiple of every panel's width.
constexpr int64_t kDequantizedRows = 512;

// Calls multiply(block, panel) for each panel of each block of rows. Blocks start at whole tiles, and
// are lower than they might be if that is what gives every thread its tasks.
template <class Multiply>
void for_panels(Context& c, const Tensor& y, const QuantizedWeight& weight,
                const WeightPrefetcher::Chunks& next, const MatmulOptions& options,
                const Multiply& multiply) {
  const int64_t tiles = ceil_div(y.rows, kInputTileRows),
                for_all_threads = std::min(ceil_div(2 * c.thread_count(), weight.panels), tiles / 2),
                row_blocks = std::max(ceil_div(y.rows, kMostTiledRows), for_all_threads);
  const auto top = [&](int64_t index) {
    return std::min(index * tiles / row_blocks * kInputTileRows, y.rows);
  };
  // A thread's panels follow one another in memory, which the kernels' prefetching counts on.
  c.for_work_stealing(row_blocks * weight.panels, kPanelsPerTask,
                      [&](int64_t begin, int64_t end, int thread) {
                        c.prefetch_when_idle(thread, next);
                        for (int64_t i = begin; i < end; ++i) {
                          const int64_t index = i / weight.panels, panel = i % weight.panels,
                                        col = panel * weight.panel_width;
                          const Block block{top(index), top(index + 1) - top(index), col,
                                            std::min(weight.panel_width, y.cols - col)};
                          multiply(block, weight.panel(panel, thread));
                          if (options.epilogue) options.epilogue(block, thread);
                        }
                      });
}

// y = x * weight^T, in integers.
void integer_matmul(Context& c, const Tensor& y, const Tensor& x, const Tensor& matrix,
                    const MatmulOptions& options) {
  const QuantizedWeight weight(c, matrix);
  const QuantizedKernels& kernels = weight.kernels;
  if (x.rows >= kTiledRows && kernels.prefers_tiles) {
    const InputTiles tiles{matrix.dtype, options.workspace, ceil_div(x.rows, kInputTileRows), weight.blocks};
    c.for_ranges(x.rows, kInputTileRows, [&](int64_t begin, int64_t end, int) {
      kernels.quantize_tile(x.row(begin), x.stride, end - begin, tiles, begin / kInputTileRows);
    });
    return for_panels(c, y, weight, {}, options, [&](const Block& block, const void* panel) {
      kernels.matmul_tiles({tiles, block.row / kInputTileRows, panel, y.row(block.row) + block.col, y.stride,
                            block.rows, block.cols});
    });
  }
  auto* inputs = static_cast<InputBlock*>(options.workspace);
  c.for_rows(x, [&](int64_t row) {
    kernels.quantize_inputs(matrix.dtype, x.row(row), weight.blocks, inputs + row * weight.blocks);
  });
  const WeightPrefetcher::Chunks next =
      y.rows <= kFewRows ? c.prefetcher.after(matrix) : WeightPrefetcher::Chunks{};
  for_panels(c, y, weight, next, options, [&](const Block& block, const void* panel) {
    kernels.matmul({matrix.dtype, inputs + block.row * weight.blocks, panel, weight.blocks,
                    y.row(block.row) + block.col, y.stride, block.rows, block.cols});
  });
}

// A buffer for some rows of a weight in f32, transposed.
Tensor dequantize_buffer(const Tensor& weight, void* memory) {
  const int64_t rows = std::min(kDequantizedRows, round_up(weight.rows, kWidestQuantizedPanel));
  return {memory, weight.cols, rows, padded_stride(rows)};
}

// Fills `buffer` with the transpose of the rows from `first` on, as far as they are in one format. Returns
// how many those are.
int64_t dequantize_rows(Context& c, const Tensor& matrix, int64_t first, const Tensor& buffer) {
  if (matrix.formats) {
    const BlockSegment segment(c.simd, matrix, first);
    const int64_t rows = std::min(buffer.cols, segment.first_row + segment.rows - first);
    c.for_ranges(rows, segment.panel_width(), [&](int64_t begin, int64_t end, int) {
      segment.decode(first + begin, end - begin, 0, matrix.cols, buffer.row(0) + begin, buffer.stride);
    });
    return rows;
  }
  const QuantizedWeight weight(c, matrix);
  const int64_t rows = std::min(buffer.cols, matrix.rows - first);
  c.for_each(ceil_div(rows, weight.panel_width), [&](int64_t i, int thread) {
    weight.kernels.decode(matrix.dtype, weight.panel(first / weight.panel_width + i, thread), weight.blocks,
                          buffer.row(0) + i * weight.panel_width, buffer.stride);
  });
  return rows;
}

// dx = dy * weight. This sum runs across blocks, which have a scale each, so it cannot be done in integers.
void dequantized_matmul(Context& c, const Tensor& dx, const Tensor& dy, const Tensor& matrix,
                        const MatmulOptions& options) {
  const Tensor buffer = dequantize_buffer(matrix, options.workspace);
  for (int64_t first = 0, rows = 0; first < matrix.rows; first += rows) {
    rows = dequantize_rows(c, matrix, first, buffer);
    MatmulOptions part{options.compute_dtype, first > 0};
    if (first + rows == matrix.rows) part.epilogue = options.epilogue;
    matmul(c, dx, {dy.col_range(first, rows)}, {buffer.col_range(0, rows), true}, part);
  }
}

}  // namespace

int64_t weight_matmul_workspace(const Tensor& a, const MatmulOperand& weight) {
  if (!has_blocks(weight.matrix.dtype)) return 0;
  if (weight.transposed && weight.matrix.formats) return block_matmul_workspace(a);
  if (weight.transposed) {
    return round_up(a.rows, kInputTileRows) * (a.cols / kBlockWidth) *
           static_cast<int64_t>(tile_input_bytes(weight.matrix.dtype));
  }
  const Tensor buffer = dequantize_buffer(weight.matrix, nullptr);
  return buffer.rows * buffer.stride * 4;
}

WeightPrefetcher::Chunks chunks_of(Context& c, const Tensor& weight) {
  if (weight.layout != Layout::packed) return {};
  const auto* first = static_cast<const char*>(weight.data);
  if (weight.formats) {
    const BlockSegment segment(c.simd, weight, 0);
    return {segment.panel(0), segment.rows / segment.panel_width(), segment.panel_bytes()};
  }
  if (is_quantized(weight.dtype)) {
    const QuantizedWeight quantized(c, weight);
    return {first, quantized.panels, quantized.panel_bytes};
  }
  return {first, weight.rows / kBlockCols,
          kBlockCols / c.simd.panel_width * panel_bytes(c.simd, weight.cols, weight.dtype)};
}

void weight_matmul(Context& c, const Tensor& result, const Tensor& a, const MatmulOperand& weight,
                   const MatmulOptions& options) {
  if (!has_blocks(weight.matrix.dtype)) return matmul(c, result, {a}, weight, options);
  if (result.size() == 0) return;
  if (!weight.transposed) return dequantized_matmul(c, result, a, weight.matrix, options);
  (weight.matrix.formats ? block_matmul : integer_matmul)(c, result, a, weight.matrix, options);
}

}  // namespace lathe::cpu
