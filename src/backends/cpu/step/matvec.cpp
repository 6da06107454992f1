#include "backends/cpu/step/matvec.h"

#include <algorithm>

#include "backends/cpu/matmul/operands.h"

namespace lathe::cpu {

bool Matvec::takes(const VectorKernels& simd, const Args<LinearOp>& t) {
  if (t.x.rows > kFewRows || t.y.size() == 0 || t.x.dtype != DType::f32 || t.weight.layout != Layout::packed)
    return false;
  return !t.weight.formats || std::ranges::all_of(t.weight.formats->segments, [&](const Segment& part) {
    // Pieces count from the weight's first row, and a segment's panels from its own.
    const BlockSegment segment(simd, t.weight, part.row);
    return segment.kernels != nullptr && part.row % segment.panel_width() == 0;
  });
}

Matvec::Matvec(Context& c, DType compute_dtype, const Args<LinearOp>& t)
    : simd_(c.simd), compute_dtype_(compute_dtype), x_(t.x), weight_(t.weight), y_(t.y) {
  if (weight_.formats) {
    for (const Segment& part : weight_.formats->segments) segments_.emplace_back(simd_, weight_, part.row);
    unit_ = segments_.front().panel_width();
    packed_row_ = ceil_div(x_.cols, kChunkWidth);
    // Each format rounds x in its own way.
    packed_bytes_ = std::ssize(segments_) * x_.rows * packed_row_ * int64_t{sizeof(InputChunk)};
  } else if (is_quantized(weight_.dtype)) {
    const QuantizedWeight& weight = quantized_.emplace(c, weight_);
    unit_ = weight.panel_width;
    packed_row_ = weight.blocks;
    packed_bytes_ = x_.rows * packed_row_ * int64_t{sizeof(InputBlock)};
  } else {
    // Half of AVX-512's panel is still the pair of cache lines that the hardware fetches together.
    unit_ = 2 * simd_.lanes;
    depth_ = block_depth(c, {weight_, true}, compute_dtype);
    packed_row_ = padded_stride(ceil_div(x_.cols, values_in_word(compute_dtype)));
    packed_bytes_ = x_.rows * packed_row_ * 4;
  }
}

WeightPrefetcher::Chunks Matvec::chunks(int64_t count, int64_t cols) const {
  if (!segments_.empty()) {
    const BlockSegment& first = segments_.front();
    return {first.panel(0), std::min(count, first.rows / cols), first.panel_bytes() * cols / unit_};
  }
  const int64_t bytes = quantized_ ? quantized_->panel_bytes * cols / unit_
                                   : panel_bytes(simd_, x_.cols, weight_.dtype) * cols / simd_.panel_width;
  return {static_cast<const char*>(weight_.data), count, bytes};
}

void Matvec::pack_input(void* packed) const {
  for (int64_t row = 0; row < x_.rows; ++row) {
    const float* x = x_.row(row);
    if (!segments_.empty()) {
      InputChunk* to = static_cast<InputChunk*>(packed) + row;
      for (const BlockSegment& segment : segments_) {
        segment.quantize_inputs(x, to, x_.rows);
        to += x_.rows * packed_row_;
      }
    } else if (quantized_) {
      quantized_->kernels.quantize_inputs(weight_.dtype, x, packed_row_,
                                          static_cast<InputBlock*>(packed) + row * packed_row_);
    } else {
      round_row(simd_, x, x_.cols, compute_dtype_, static_cast<float*>(packed) + row * packed_row_);
    }
  }
}

void Matvec::multiply(const void* packed, int64_t begin, int64_t end, int thread) const {
  if (!segments_.empty()) return multiply_blocks(packed, begin, end);
  if (quantized_) return multiply_integers(packed, begin, end, thread);
  // The microkernel starts at a panel's edge, unless it stays within that panel.
  const int64_t edge = std::min(round_up(begin, simd_.panel_width), end);
  multiply_floats(packed, begin, edge);
  for (int64_t col = edge; col < end; col += kBlockCols)
    multiply_floats(packed, col, std::min(col + kBlockCols, end));
}

void Matvec::multiply_floats(const void* packed, int64_t begin, int64_t end) const {
  if (begin == end) return;
  const DType dtype = weight_.dtype;
  const Panels panels{static_cast<char*>(weight_.data), panel_bytes(simd_, x_.cols, dtype), dtype};
  const int64_t step = panel_bytes(simd_, 1, dtype),
                within = begin % simd_.panel_width * step / simd_.panel_width;
  for (int64_t k = 0; k < x_.cols; k += depth_) {
    simd_.matmul({.a = static_cast<const float*>(packed) + k / values_in_word(compute_dtype_),
                  .a_row = packed_row_,
                  .a_step = 1,
                  .b = panels.from(simd_, k, begin).first + within,
                  .b_step = step,
                  .b_panel = panels.stride,
                  .c = y_.row(0) + begin,
                  .c_row = y_.stride,
                  .m = y_.rows,
                  .n = end - begin,
                  .k = std::min(depth_, x_.cols - k),
                  .accumulate = k > 0,
                  .format = compute_dtype_ == DType::bf16 ? PanelFormat::bf16_dot : panel_format(dtype)});
  }
}

void Matvec::multiply_integers(const void* packed, int64_t begin, int64_t end, int thread) const {
  for (int64_t col = begin; col < end; col += unit_) {
    quantized_->kernels.matmul({weight_.dtype, static_cast<const InputBlock*>(packed),
                                quantized_->panel(col / unit_, thread), packed_row_, y_.row(0) + col,
                                y_.stride, y_.rows, std::min(unit_, end - col)});
  }
}

void Matvec::multiply_blocks(const void* packed, int64_t begin, int64_t end) const {
  const auto* inputs = static_cast<const InputChunk*>(packed);
  for (const BlockSegment& segment : segments_) {
    const int64_t last = std::min(end, segment.first_row + segment.rows);
    for (int64_t col = std::max(begin, segment.first_row); col < last; col += unit_) {
      segment.kernels->matmul({inputs, x_.rows, segment.panel(col), x_.cols, y_.row(0) + col, y_.stride,
                               y_.rows, std::min(unit_, last - col)});
    }
    inputs += x_.rows * packed_row_;
  }
}

}  // namespace lathe::cpu
