#include "backends/cpu/matmul/grouped_matmul.h"

#include <optional>
#include <utility>

#include "backends/cpu/matmul/block_weight.h"
#include "backends/cpu/matmul/expert_panels.h"
#include "backends/cpu/matmul/quantized_weight.h"

namespace lathe::cpu {
namespace {

// One thread's share of a grouped matmul. A task is kBlockCols columns of one chunk. A thread goes along a
// chunk, and keeps its rows of A, gathered and rounded, from one task to the next.
class GroupedWorker {
 public:
  GroupedWorker(Context& c, const Tensor& result, const RoutedRows& a, const MatmulOperand& weights,
                int64_t experts, DType compute_dtype)
      : c_(c),
        result_(result),
        a_(a),
        stack_(weights.matrix),
        panels_(c, weights, experts, compute_dtype),
        compute_dtype_(compute_dtype),
        in_integers_(is_quantized(stack_.dtype) && weights.is_prepacked()) {
    if (!stack_.formats || !weights.is_prepacked()) return;
    if (const BlockSegment whole(c.simd, stack_, 0); whole.kernels) blocks_.emplace(whole);
  }

  void multiply(const ExpertChunk& chunk, const Block& block, int64_t next_expert, int thread) {
    if (blocks_) return multiply_blocks(chunk, block, thread);
    if (std::exchange(held_row_, chunk.row) != chunk.row) gather(chunk, thread);
    in_integers_ ? multiply_integers(chunk.expert, block, thread)
                 : multiply_floats(chunk.expert, block, next_expert, thread);
  }

 private:
  void gather(const ExpertChunk& chunk, int thread) {
    const int64_t k = a_.matrix.cols;
    const int64_t words = in_integers_ ? k / kBlockWidth * int64_t{sizeof(InputBlock)} / 4
                                       : ceil_div(k, values_in_word(compute_dtype_));
    const int64_t stride = in_integers_ ? words : padded_stride(words);
    left_ = {c_.left_scratch(thread, chunk.rows * stride), chunk.rows, words, stride};
    for (int64_t i = 0; i < chunk.rows; ++i) {
      const float* from = a_.row(chunk.row + i);
      if (in_integers_) {
        quantized_kernels(c_.simd).quantize_inputs(stack_.dtype, from, k / kBlockWidth,
                                                   reinterpret_cast<InputBlock*>(left_.row(i)));
      } else {
        round_row(c_.simd, from, k, compute_dtype_, left_.row(i));
      }
    }
  }

  void multiply_integers(int64_t expert, const Block& block, int thread) const {
    const QuantizedWeight weight(c_, stack_);
    for (int64_t col = block.col; col < block.col + block.cols; col += weight.panel_width) {
      weight.kernels.matmul({stack_.dtype, static_cast<const InputBlock*>(left_.data),
                             weight.panel((expert * result_.cols + col) / weight.panel_width, thread),
                             weight.blocks, result_.row(block.row) + col, result_.stride, block.rows,
                             weight.panel_width});
    }
  }

  void multiply_blocks(const ExpertChunk& chunk, const Block& block, int thread) {
    const int64_t k = a_.matrix.cols,
                  words = chunk.rows * ceil_div(k, kChunkWidth) * int64_t{sizeof(InputChunk)} / 4;
    auto* inputs = reinterpret_cast<InputChunk*>(c_.left_scratch(thread, words));
    if (std::exchange(held_row_, chunk.row) != chunk.row) {
      for (int64_t i = 0; i < chunk.rows; ++i)
        blocks_->quantize_inputs(a_.row(chunk.row + i), inputs + i, chunk.rows);
    }
    for (int64_t col = block.col; col < block.col + block.cols; col += blocks_->panel_width()) {
      blocks_->kernels->matmul({inputs, chunk.rows, blocks_->panel(chunk.expert * result_.cols + col), k,
                                result_.row(block.row) + col, result_.stride, block.rows,
                                blocks_->panel_width()});
    }
  }

  void multiply_floats(int64_t expert, const Block& block, int64_t next_expert, int thread) const {
    const int64_t k = a_.matrix.cols, in_word = values_in_word(compute_dtype_);
    const int64_t depth = even_chunk(k, kBlockWords * in_word, 32);
    for (int64_t at = 0; at < k; at += depth) {
      const Block part{at, std::min(depth, k - at), block.col, block.cols};
      const Panels b =
          panels_.panels(expert, part, compute_dtype_ == DType::f32 && block.rows >= kWidenRows, thread);
      c_.simd.matmul({.a = left_.row(0) + at / in_word,
                      .a_row = left_.stride,
                      .a_step = 1,
                      .b = b.first,
                      .b_step = panel_bytes(c_.simd, 1, b.dtype),
                      .b_panel = b.stride,
                      .c = result_.row(block.row) + block.col,
                      .c_row = result_.stride,
                      .m = block.rows,
                      .n = block.cols,
                      .k = part.rows,
                      .accumulate = at > 0,
                      .format = compute_dtype_ == DType::bf16 ? PanelFormat::bf16_dot : panel_format(b.dtype),
                      .prefetch = block.rows <= kStreamedRows ? PrefetchHint{}
                                                              : panels_.after(expert, part, next_expert)});
    }
  }

  // Up to this many rows, the microkernel prefetches just ahead of itself.
  static constexpr int64_t kStreamedRows = 3;

  Context& c_;
  Tensor result_;
  RoutedRows a_;
  Tensor stack_;
  ExpertPanels panels_;
  DType compute_dtype_;
  bool in_integers_;
  std::optional<BlockSegment> blocks_;  // if a block format's integer kernels do the work
  int64_t held_row_ = -1;               // the first of the chunk that left_ holds
  Tensor left_;
};

}  // namespace

std::vector<ExpertChunk> expert_chunks(const Tensor& bounds, int64_t max_rows) {
  std::vector<ExpertChunk> chunks;
  for (int64_t expert = 0; expert + 1 < bounds.rows; ++expert) {
    const int64_t begin = index_at(bounds, expert), end = index_at(bounds, expert + 1);
    if (begin == end) continue;
    const int64_t rows = even_chunk(end - begin, max_rows, 1);
    for (int64_t row = begin; row < end; row += rows)
      chunks.push_back({expert, row, std::min(rows, end - row)});
  }
  return chunks;
}

void grouped_matmul(Context& c, const Tensor& result, const RoutedRows& a, const MatmulOperand& weights,
                    const Tensor& bounds, DType compute_dtype, const ExpertEpilogue& epilogue) {
  // A chunk's rows of A stay in L2.
  const int64_t max_rows =
      std::clamp<int64_t>(kLeftWords * values_in_word(compute_dtype) / a.matrix.cols, kWidenRows, 258);
  const std::vector<ExpertChunk> chunks = expert_chunks(bounds, max_rows);
  const int64_t per_chunk = ceil_div(result.cols, kBlockCols), count = std::ssize(chunks);
  const WeightPrefetcher::Chunks next_weight =
      result.rows == count ? c.prefetcher.after(weights.matrix) : WeightPrefetcher::Chunks{};
  // A thief gathers a chunk's rows again, so threads take whole chunks if there are enough of them.
  const int64_t batch = count >= 4 * c.thread_count() ? per_chunk : 1;
  c.for_work_stealing(
      count * per_chunk, batch,
      [&, worker = GroupedWorker(c, result, a, weights, bounds.rows - 1, compute_dtype)](
          int64_t begin, int64_t end, int thread) mutable {
        c.prefetch_when_idle(thread, next_weight);
        for (int64_t task = begin; task < end; ++task) {
          const int64_t index = task / per_chunk, col = task % per_chunk * kBlockCols;
          const ExpertChunk& chunk = chunks[index];
          const Block block{chunk.row, chunk.rows, col, std::min(kBlockCols, result.cols - col)};
          worker.multiply(chunk, block, chunks[std::min(index + 1, count - 1)].expert, thread);
          epilogue(chunk.expert, block);
        }
      });
}

}  // namespace lathe::cpu
