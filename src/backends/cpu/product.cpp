#include "backends/cpu/product.h"

namespace lathe::cpu {
namespace {

// A task multiplies up to kBlockRows rows by a block of the right factor that stays in L2 (at most 192 KiB),
// while six rows of the left factor at a time stay in L1 (at most 18 KiB).
constexpr int64_t kBlockCols = 64;
constexpr int64_t kBlockWords = 768;
constexpr int64_t kBlockRows = 516;
// Tasks read this much of k before any moves on, so that the left factor's part stays in L3.
constexpr int64_t kPassDepth = 4096;
// From here on, widening a block of bf16 weights once costs less than widening it in every tile.
constexpr int64_t kWidenRows = 48;
// For oneDNN, a depth that varies from step to step is cut into these.
constexpr int64_t kLibraryDepth = 128;
// Up to here a product waits for memory, and reading each panel from end to end matters most.
constexpr int64_t kFewRows = 6;

int64_t padded_words(int64_t k, DType arithmetic) {
  return padded_stride(arithmetic == DType::bf16 ? ceil_div(k, 2) : k);
}

// The left factor as rows of 32-bit words: one f32 each, or two bf16.
Tensor prepare_left(Context& c, const Factor& a, const ProductOptions& options) {
  if (product_workspace(a, options.arithmetic) == 0) return a.matrix;
  const int64_t k = a.cols();
  // oneDNN reads dense rows only.
  const bool dense = c.library && options.arithmetic == DType::bf16;
  const Tensor words{options.workspace, a.rows(), k,
                     dense ? ceil_div(k, 2) : padded_words(k, options.arithmetic)};
  const auto round_row = [&](const float* from, int64_t row) {
    if (options.arithmetic == DType::f16) return c.simd.round_to_f16(from, k, words.row(row));
    words.row<uint32_t>(row)[(k - 1) / 2] = 0;
    c.simd.narrow_to_bf16(from, k, words.row(row));
  };
  if (!a.transposed) {
    c.for_rows(a.matrix, [&](int64_t row) { round_row(a.matrix.row(row), row); });
    return words;
  }
  c.for_ranges(a.rows(), 64, [&](int64_t begin, int64_t end, int thread) {
    const float* from = a.matrix.row(0) + begin;
    if (options.arithmetic == DType::f32) {
      return c.simd.transpose(from, a.matrix.stride, k, end - begin, words.row(begin), words.stride);
    }
    const int64_t stride = padded_words(k, DType::f32);
    float* turned = c.scratch(thread, (end - begin) * stride);
    c.simd.transpose(from, a.matrix.stride, k, end - begin, turned, stride);
    for (int64_t row = begin; row < end; ++row) round_row(turned + (row - begin) * stride, row);
  });
  return words;
}

// Cuts [0, total) into equal pieces of at most `largest`, each a multiple of `unit`.
int64_t even_piece(int64_t total, int64_t largest, int64_t unit) {
  return round_up(ceil_div(total, ceil_div(total, largest)), unit);
}

// How much of k one block covers.
int64_t block_depth(const Context& c, const Factor& b, DType arithmetic) {
  if (c.library)
    return b.matrix.layout == Layout::plain ? kLibraryDepth : even_piece(b.rows(), kPassDepth, 32);
  return even_piece(b.rows(), kBlockWords * (arithmetic == DType::bf16 ? 2 : 1), 32);
}

// The blocks of a result, in the order they are handed out.
class Blocks {
 public:
  Blocks(int64_t m, int64_t n, int64_t threads) : m_(m), n_(n), block_rows_(even_piece(m, kBlockRows, 6)) {
    per_row_ = ceil_div(n, kBlockCols);
    const int64_t count = ceil_div(m, block_rows_) * per_row_;
    // The last blocks are cut into strips, so that threads finish together.
    whole_ = threads == 1 ? count : std::max<int64_t>(count - threads, 0);
    strips_ = std::clamp<int64_t>(block_rows_ / 96, 1, std::max<int64_t>(4, 2 * threads / count));
    size_ = whole_ + (count - whole_) * strips_;
  }

  int64_t size() const { return size_; }

  Block operator[](int64_t task) const {
    const int64_t index = task < whole_ ? task : whole_ + (task - whole_) / strips_;
    const int64_t row = index / per_row_ * block_rows_, col = index % per_row_ * kBlockCols;
    const int64_t rows = std::min(block_rows_, m_ - row), cols = std::min(kBlockCols, n_ - col);
    if (task < whole_) return {row, rows, col, cols};
    const int64_t strip_rows = round_up(ceil_div(rows, strips_), 6),
                  skipped = (task - whole_) % strips_ * strip_rows;
    return {row + skipped, std::min(strip_rows, rows - skipped), col, cols};
  }

 private:
  int64_t m_, n_, block_rows_, per_row_, whole_, strips_, size_;
};

struct Panels {
  const char* first;
  int64_t bytes;  // from one to the next
  DType dtype;
};

// b[k : k + depth, block's columns], in place or in the thread's scratch.
Panels panels_for(Context& c, int thread, const Factor& b, DType arithmetic, const Block& block, int64_t k,
                  int64_t depth) {
  const VectorKernels& simd = c.simd;
  const Tensor& matrix = b.matrix;
  const int64_t count = ceil_div(block.cols, simd.panel_width),
                bytes = panel_bytes(simd, round_up(depth, 2), arithmetic);
  const auto scratch = [&] { return c.scratch(thread, count * bytes / 4); };
  if (matrix.layout == Layout::plain) {
    simd.pack({b.transposed ? matrix.address(block.col, k) : matrix.address(k, block.col), matrix.dtype,
               b.transposed ? 1 : matrix.stride, b.transposed ? matrix.stride : 1, depth, block.cols,
               scratch(), bytes, panel_format(arithmetic)});
    return {reinterpret_cast<char*>(scratch()), bytes, arithmetic};
  }
  const int64_t whole = panel_bytes(simd, b.rows(), matrix.dtype);
  const char* first = static_cast<char*>(matrix.data) + block.col / simd.panel_width * whole +
                      panel_bytes(simd, k, matrix.dtype);
  if (matrix.dtype != DType::bf16 || arithmetic != DType::f32 || block.rows < kWidenRows)
    return {first, whole, matrix.dtype};
  for (int64_t i = 0; i < count; ++i) simd.widen_panel(first + i * whole, depth, scratch() + i * bytes / 4);
  return {reinterpret_cast<char*>(scratch()), bytes, DType::f32};
}

// result[block] (+)= a[block's rows, k : k + depth] * b[k : k + depth, block's columns]
void multiply_block(Context& c, int thread, const Tensor& result, const Tensor& a, const Factor& b,
                    DType arithmetic, const Block& block, int64_t k, int64_t depth, bool accumulate) {
  const Panels panels = panels_for(c, thread, b, arithmetic, block, k, depth);
  const bool dot = arithmetic == DType::bf16;
  const auto rows_from = [&](int64_t row) {
    return Product{a.row(row) + (dot ? k / 2 : k),
                   a.stride,
                   1,
                   panels.first,
                   panel_bytes(c.simd, 1, panels.dtype),
                   panels.bytes,
                   result.row(row) + block.col,
                   result.stride,
                   block.row + block.rows - row,
                   block.cols,
                   depth,
                   accumulate,
                   dot ? PanelFormat::bf16_dot : panel_format(panels.dtype)};
  };
  // oneDNN builds code for each depth, and only a weight's depth is the same at every step.
  const bool offered = c.library && (b.matrix.layout != Layout::plain || depth == kLibraryDepth);
  const int64_t done = offered ? c.library->multiply(rows_from(block.row), thread) : 0;
  c.simd.multiply(rows_from(block.row + done));
}

}  // namespace

int64_t panel_bytes(const VectorKernels& simd, int64_t k, DType dtype) {
  return simd.panel_width * (dtype == DType::bf16 ? round_up(k, 2) : k) * size_of(dtype);
}

PanelFormat panel_format(DType dtype) {
  return dtype == DType::f32 ? PanelFormat::f32 : dtype == DType::f16 ? PanelFormat::f16 : PanelFormat::bf16;
}

int64_t product_workspace(const Factor& a, DType arithmetic) {
  return a.transposed || arithmetic != DType::f32 ? a.rows() * padded_words(a.cols(), arithmetic) * 4 : 0;
}

void multiply(Context& c, const Tensor& result, const Factor& a, const Factor& b,
              const ProductOptions& options) {
  const int64_t k = a.cols();
  if (result.size() == 0 || k == 0) return;
  const Tensor left = prepare_left(c, a, options);
  const Blocks blocks(result.rows, result.cols, c.thread_count());
  const int64_t depth = block_depth(c, b, options.arithmetic);
  const int64_t pass_depth = result.rows <= kFewRows ? k : kPassDepth / depth * depth;
  for (int64_t first = 0; first < k; first += pass_depth) {
    const int64_t end = std::min(k, first + pass_depth);
    c.for_each(blocks.size(), [&](int64_t task, int thread) {
      const Block block = blocks[task];
      if (block.rows <= 0) return;
      for (int64_t at = first; at < end; at += depth) {
        multiply_block(c, thread, result, left, b, options.arithmetic, block, at, std::min(depth, end - at),
                       options.accumulate || at > 0);
      }
      if (end == k && options.finish) options.finish(block, thread);
    });
  }
}

}  // namespace lathe::cpu
