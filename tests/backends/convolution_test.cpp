// The causal convolution on every backend and instruction set present.
#include "ops/nn/convolution.h"

#include <numeric>

#include "backends/conformance.h"

namespace lathe {
namespace {

// Sums of up to 150 products in f32, and an exponential.
constexpr double kConvTolerance = 1e-5;

struct ConvCase {
  CausalConvOp op;
  bool bias;

  int64_t x_width() const { return (op.gated ? 3 : 1) * op.channels; }
};

const ConvCase kConvCases[] = {{{.channels = 581, .taps = 4, .silu = true}, false},
                               {{.channels = 72, .taps = 3, .gated = true}, true},
                               {{.channels = 13, .taps = 7, .silu = true, .gated = true}, true},
                               {{.channels = 8, .taps = kMostTaps}, false},
                               {{.channels = 5, .taps = 1}, true}};

std::vector<int32_t> bounds_of(const std::vector<int32_t>& lengths) {
  std::vector<int32_t> bounds(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), bounds.begin() + 1);
  return bounds;
}

TEST_P(Conformance, CausalConv) {
  for (const ConvCase& shape : kConvCases) {
    const CausalConvOp& op = shape.op;
    const Operand* offsets = indices(bounds_of({1, 30, 2, 67, 3}));
    const int64_t rows = offsets->indices.back(), size = op.channels * op.taps;
    const Operand *x = activation(rows, shape.x_width()), *weights = floats(1, size, 0.5f),
                  *bias = shape.bias ? floats(1, op.channels) : nullptr;
    check(op, {.x = x, .offsets = offsets, .weight = weights, .bias = bias, .y = output(rows, op.channels)},
          kConvTolerance);
    for (const bool trained : {true, false}) {
      check(CausalConvBackwardOp{op},
            {x, offsets, weights, bias, activation(rows, op.channels), output(rows, shape.x_width()),
             trained ? floats(1, size) : nullptr, trained && bias ? floats(1, op.channels) : nullptr},
            kConvTolerance);
    }
  }
}

TEST_P(Conformance, CausalConvOverState) {
  for (const ConvCase& shape : kConvCases) {
    const CausalConvOp& op = shape.op;
    if (op.state_width() == 0) continue;
    // A sequence that starts at position 0 must ignore what its slot holds.
    const Operand *state = floats(4, op.state_width()), *weights = floats(1, op.channels * op.taps, 0.5f),
                  *bias = shape.bias ? floats(1, op.channels) : nullptr;
    int32_t lengths[3] = {};
    // The third sequence only pads a recorded step.
    for (const std::vector<int32_t>& added : {std::vector{1, 40, 0}, {1, 1, 0}, {35, 2, 0}, {0, 1, 0}}) {
      std::vector<int32_t> positions;
      for (const int s : {0, 1}) {
        for (int i = 0; i < added[s]; ++i) positions.push_back(lengths[s]++);
      }
      positions.push_back(0);
      const int64_t rows = std::ssize(positions);
      check(op,
            {activation(rows, shape.x_width()), indices(bounds_of(added)), weights, bias, indices(positions),
             indices({2, 0, 0}), state, activation(rows, op.channels)},
            kConvTolerance);
    }
  }
}

}  // namespace
}  // namespace lathe
