#pragma once

#include <vector>

#include "ops/nn/lstm.h"
#include "torch_abi.h"

namespace lathe::python::torch {

// The arguments that the schemas in lathe/_lstm_ops.py start with, and the sizes that follow from them.
struct LstmLayer {
  explicit LstmLayer(Arguments& arguments);

  // Checks the sizes. `given_offsets` and `given_rows` may be None.
  void measure(TensorHandle given_offsets, TensorHandle given_rows);

  // Absent for None. Throws unless the tensor has this size and type, and is on the input's device.
  Tensor view(const char* name, const TensorHandle& tensor, int64_t height, int64_t cols,
              DType dtype = DType::f32) const;
  // The input's sizes, with another width.
  std::vector<int64_t> by_token(int64_t cols) const;

  // The operands that the two ops have in common.
  template <class Kind>
  Args<Kind> operands() const {
    return {.x = view("x", x, tokens, input, type),
            .offsets = view("offsets", offsets, sequences + 1, 1, DType::i32),
            .rows = view("rows", rows, tokens, 1, DType::i32),
            .weight_ih = view("weight_ih", weight_ih, 4 * hidden, input, type),
            .weight_hh = view("weight_hh", weight_hh, 4 * hidden, width, type),
            .weight_hr = view("weight_hr", weight_hr, width, hidden, type),
            .h0 = view("h0", h0, sequences, width),
            .c0 = view("c0", c0, sequences, hidden)};
  }

  TensorHandle x, h0, c0, weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, batch_sizes;
  bool batch_first, reverse;

  int device = kCpu;
  DType type = DType::f32;
  int64_t tokens = 0, sequences = 0, longest = 0, input = 0, hidden = 0, width = 0;
  TensorHandle offsets, rows;  // as LstmOp's
};

}  // namespace lathe::python::torch
