#include "backends/cpu/matmul/block_matmul.h"

#include "backends/cpu/matmul/block_weight.h"
#include "backends/cpu/matmul/operands.h"

namespace lathe::cpu {
namespace {

// A thread's block of quantized inputs stays in L2, unless that leaves too few rows to pay for expanding a
// panel.
constexpr int64_t kInputChunksInCache = 768, kFewestBlockRows = 48, kMostBlockRows = 192;
// A multiple of every microkernel's height.
constexpr int64_t kBlockTileMultiple = 12;
// Panels that a thread takes at a time. With one row, a panel can take less than a microsecond.
constexpr int64_t kBlockPanelsPerTask = 4;
// Rows of a weight that are unpacked to f32 at a time.
constexpr int64_t kUnpackedRows = 8;

void multiply_in_integers(Context& c, const Tensor& y, const Tensor& x, const BlockSegment& segment,
                          const WeightPrefetcher::Chunks& next, const MatmulOptions& options) {
  const int64_t chunks = ceil_div(x.cols, kChunkWidth), width = segment.panel_width(),
                panels = ceil_div(segment.rows, width);
  const int64_t most = std::clamp(kInputChunksInCache / chunks, kFewestBlockRows, kMostBlockRows);
  const int64_t block_rows = round_up(ceil_div(x.rows, ceil_div(x.rows, most)), kBlockTileMultiple);
  // A block of rows is in one piece, in the order in which the kernels read it.
  auto* inputs = static_cast<InputChunk*>(options.workspace);
  const auto height_at = [&](int64_t top) { return std::min(block_rows, x.rows - top); };
  c.for_rows(x, [&](int64_t row) {
    const int64_t top = row / block_rows * block_rows;
    segment.quantize_inputs(x.row(row), inputs + top * chunks + (row - top), height_at(top));
  });
  // A thread's panels follow one another in memory, which the kernels' prefetching counts on.
  c.for_work_stealing(
      ceil_div(x.rows, block_rows) * panels, kBlockPanelsPerTask,
      [&](int64_t begin, int64_t end, int thread) {
        c.prefetch_when_idle(thread, next);
        for (int64_t i = begin; i < end; ++i) {
          const int64_t top = i / panels * block_rows, first = i % panels * width;
          const Block block{top, height_at(top), segment.first_row + first,
                            std::min(width, segment.rows - first)};
          segment.kernels->matmul({inputs + top * chunks, block.rows, segment.panel(block.col), x.cols,
                                   y.row(top) + block.col, y.stride, block.rows, block.cols});
          if (options.epilogue) options.epilogue(block, thread);
        }
      });
}

// The generic path, which needs only the format's unpacking.
void multiply_unpacked(Context& c, const Tensor& y, const Tensor& x, const BlockSegment& segment,
                       const MatmulOptions& options) {
  const int64_t parts = ceil_div(segment.rows, kBlockCols), stride = padded_stride(x.cols);
  const int64_t block_rows = even_chunk(x.rows, kFewestBlockRows, 3);
  c.for_work_stealing(ceil_div(x.rows, block_rows) * parts, 1, [&](int64_t task, int64_t, int thread) {
    const int64_t top = task / parts * block_rows, first = task % parts * kBlockCols;
    const Block block{top, std::min(block_rows, x.rows - top), segment.first_row + first,
                      std::min(kBlockCols, segment.rows - first)};
    for (int64_t col = block.col; col < block.col + block.cols; col += kUnpackedRows) {
      const Tensor rows{c.scratch(thread, kUnpackedRows * stride),
                        std::min(kUnpackedRows, block.col + block.cols - col), x.cols, stride};
      for (int64_t i = 0; i < rows.rows; ++i) segment.unpack(col + i, rows.row(i));
      dot_rows_serial(c.simd, y.row_range(top, block.rows).col_range(col, rows.rows),
                      x.row_range(top, block.rows), rows, 1);
    }
    if (options.epilogue) options.epilogue(block, thread);
  });
}

}  // namespace

int64_t block_matmul_workspace(const Tensor& x) {
  return x.rows * ceil_div(x.cols, kChunkWidth) * int64_t{sizeof(InputChunk)};
}

void block_matmul(Context& c, const Tensor& y, const Tensor& x, const Tensor& weight,
                  const MatmulOptions& options) {
  for (const Segment& part : weight.formats->segments) {
    const BlockSegment segment(c.simd, weight, part.row);
    if (!segment.kernels) {
      multiply_unpacked(c, y, x, segment, options);
      continue;
    }
    const bool prefetches = y.rows <= kFewRows && part.row + part.rows == weight.rows;
    multiply_in_integers(c, y, x, segment,
                         prefetches ? c.prefetcher.after(weight) : WeightPrefetcher::Chunks{}, options);
  }
}

}  // namespace lathe::cpu
