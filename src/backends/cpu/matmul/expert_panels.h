#pragma once

#include "backends/cpu/matmul/operands.h"

namespace lathe::cpu {

// A stack of experts' weights in any form, seen as the B operand of one expert at a time.
class ExpertPanels {
 public:
  ExpertPanels(Context& c, const MatmulOperand& weights, int64_t experts, DType compute_dtype);

  // A part of an expert's B, at most kBlockCols wide: where it lies, or else packed into the thread's
  // scratch. With `widens`, bf16 becomes f32.
  Panels panels(int64_t expert, const Block& part, bool widens, int thread) const;

  // What to prefetch during the matmul with `part`, if the thread goes on to expert `next` after this one.
  PrefetchHint after(int64_t expert, const Block& part, int64_t next) const;

 private:
  Panels in_place(int64_t expert, int64_t row, int64_t col) const;
  // Gives the dequantized part, in `buffer`, as the source of a packing.
  PackArgs dequantized(int64_t expert, const Block& part, float* buffer, int thread) const;

  Context& c_;
  MatmulOperand weights_;
  int64_t out_, in_;  // of one expert
  DType compute_dtype_;
};

}  // namespace lathe::cpu
