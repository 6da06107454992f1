#include "backends/cpu/matmul/matmul.h"

#include "backends/cpu/matmul/operands.h"

namespace lathe::cpu {
namespace {

// An unpacked B is packed this much at a time, which stays in L3.
constexpr int64_t kPackedBytes = 4 << 20;
// For oneDNN, a k that varies from step to step is cut into blocks of this size.
constexpr int64_t kLibraryDepth = 128;
constexpr int64_t kMaxLibraryDepth = 4096;
// With this many rows for each thread, computing hides the time that each takes to read the whole weight.
constexpr int64_t kOwnRows = 24;

// How many rows one block covers: enough to hide prefetching the next panels, or to pay for widening the
// current ones. If there are enough rows, each thread gets its own, so that activations stay in one core's
// cache from op to op.
int64_t block_height(const Context& c, int64_t m, DType compute_dtype) {
  const int64_t max_rows = c.library                      ? 516
                           : compute_dtype == DType::bf16 ? 132
                                                          : 258,
                threads = c.thread_count();
  const int64_t min_rows = compute_dtype == DType::bf16 ? kOwnRows : kWidenRows;
  if (c.library || m < min_rows * threads) return even_chunk(m, max_rows, 6);
  const int64_t own = ceil_div(m, threads);
  return ceil_div(own, ceil_div(own, max_rows));
}

// Numbers the strips of a result: down each block, then along each row of blocks. Threads take whole blocks
// until few are left.
class Strips {
 public:
  Strips(int64_t m, int64_t n, int64_t block_rows, int64_t threads)
      : m_(m),
        n_(n),
        block_rows_(block_rows),
        per_row_(ceil_div(n, kBlockCols)),
        per_block_(std::max<int64_t>(block_rows_ / kWidenRows, block_rows_ >= 24 ? 2 : 1)) {
    const int64_t for_all_threads = ceil_div(2 * threads, ceil_div(m, block_rows) * per_row_);
    per_block_ = std::max(per_block_, std::min(for_all_threads, ceil_div(block_rows, 6)));
  }

  int64_t per_block() const { return per_block_; }
  int64_t size() const { return ceil_div(m_, block_rows_) * per_row_ * per_block_; }

  // Strips [begin, end) of one block.
  Block joined(int64_t begin, int64_t end) const {
    const int64_t block = begin / per_block_, top = block / per_row_ * block_rows_,
                  col = block % per_row_ * kBlockCols;
    const auto row = [&](int64_t strip) {
      const int64_t tiles = (strip - block * per_block_) * ceil_div(block_rows_, 6) / per_block_;
      return std::min(m_, top + std::min(tiles * 6, block_rows_));
    };
    return {row(begin), row(end) - row(begin), col, std::min(kBlockCols, n_ - col)};
  }

 private:
  int64_t m_, n_, block_rows_, per_row_, per_block_;
};

// The matmul with one part of B.
struct Pass {
  Tensor result;
  Block part;
  Panels panels;
  int64_t depth;  // of a block
  DType compute_dtype;
  bool accumulate;
  bool packed_here;

  // `block` counts its columns, and `k` its rows, from the part's first. `left` holds the block's rows.
  void matmul(Context& c, int thread, const Tensor& left, const Block& block, int64_t k) const {
    const VectorKernels& simd = c.simd;
    const int64_t rows = std::min(depth, part.rows - k);
    Panels b = panels.from(simd, k, block.col);
    if (b.dtype == DType::bf16 && compute_dtype == DType::f32 && block.rows >= kWidenRows)
      b = widened(c, thread, b, rows, block.cols);
    const auto rows_from = [&](int64_t row) {
      return MatmulArgs{
          .a = left.row(row) + k / values_in_word(compute_dtype),
          .a_row = left.stride,
          .a_step = 1,
          .b = b.first,
          .b_step = panel_bytes(simd, 1, b.dtype),
          .b_panel = b.stride,
          .c = result.row(block.row + row) + part.col + block.col,
          .c_row = result.stride,
          .m = block.rows - row,
          .n = block.cols,
          .k = rows,
          .accumulate = accumulate || k > 0,
          .format = compute_dtype == DType::bf16 ? PanelFormat::bf16_dot : panel_format(b.dtype),
          .prefetch = after(simd, block, k)};
    };
    // oneDNN builds code for each depth, and only a weight's depth is the same at every step.
    const bool offered = c.library && (!packed_here || rows == kLibraryDepth);
    simd.matmul(rows_from(offered ? c.library->matmul(rows_from(0), thread) : 0));
  }

  // What to prefetch: the next block along k, or else the next along n.
  PrefetchHint after(const VectorKernels& simd, const Block& block, int64_t k) const {
    if (result.rows <= kFewRows) return {};
    const bool deeper = k + depth < part.rows;
    const int64_t row = deeper ? k + depth : 0, col = deeper ? block.col : block.col + block.cols;
    return {panels.from(simd, row, col < part.cols ? col : 0).first, panels.stride,
            panel_bytes(simd, std::min(depth, part.rows - row), panels.dtype)};
  }
};

}  // namespace

int64_t block_depth(const Context& c, const MatmulOperand& b, DType compute_dtype) {
  if (c.library) return b.is_prepacked() ? even_chunk(b.rows(), kMaxLibraryDepth, 32) : kLibraryDepth;
  return even_chunk(b.rows(), kBlockWords * values_in_word(compute_dtype), 32);
}

void matmul(Context& c, const Tensor& result, const MatmulOperand& a, const MatmulOperand& b,
            const MatmulOptions& options) {
  const int64_t k = a.cols(), n = result.cols;
  if (result.size() == 0 || k == 0) return;
  const DType compute_dtype = options.compute_dtype;
  const bool packs = !b.is_prepacked();
  const WeightPrefetcher::Chunks next =
      result.rows <= kFewRows ? c.prefetcher.after(b.matrix) : WeightPrefetcher::Chunks{};
  const int64_t height = block_height(c, result.rows, compute_dtype),
                depth = block_depth(c, b, compute_dtype);
  const int64_t pass_blocks =
      std::max<int64_t>(kLeftWords * values_in_word(compute_dtype) / (height * depth), 1);
  const int64_t pass_depth = std::min(k, pass_blocks * depth);
  const int64_t pass_cols =
      packs ? even_chunk(n, kPackedBytes / (pass_depth * size_of(compute_dtype)), kBlockCols) : n;
  for (int64_t col = 0; col < n; col += pass_cols) {
    for (int64_t row = 0; row < k; row += pass_depth) {
      const Block part{row, std::min(pass_depth, k - row), col, std::min(pass_cols, n - col)};
      const Pass pass{result, part,          pack_right(c, b, part, compute_dtype),
                      depth,  compute_dtype, options.accumulate || row > 0,
                      packs};
      const Strips strips(result.rows, part.cols, height, c.thread_count());
      // A thread goes along a row of blocks, and keeps their rows of A from one to the next.
      const auto task = [&, left = Tensor{}, top = int64_t{0}](int64_t begin, int64_t end,
                                                               int thread) mutable {
        const Block block = strips.joined(begin, end);
        if (block.rows == 0) return;
        c.prefetch_when_idle(thread, next);
        if (block.row < top || block.row + block.rows > top + left.rows) {
          top = block.row;
          left = pack_left(c, thread, a, {top, block.rows, row, part.rows}, compute_dtype);
        }
        for (int64_t at = 0; at < part.rows; at += depth)
          pass.matmul(c, thread, left.row_range(block.row - top, block.rows), block, at);
        if (row + part.rows == k && options.epilogue)
          options.epilogue({block.row, block.rows, col + block.col, block.cols}, thread);
      };
      c.for_work_stealing(strips.size(), strips.per_block(), task);
    }
  }
}

}  // namespace lathe::cpu
