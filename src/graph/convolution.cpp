#include "graph/convolution.h"

#include "core/error.h"

namespace lathe {

Value causal_conv(const Scope& s, Value x, const CausalConvOp& op, bool bias, float init_std) {
  Graph& g = s.graph;
  if (op.taps < 1 || op.taps > kMostTaps)
    fail_input("{}: the convolution has {} taps, and Lathe runs from 1 to {}.", s.name, op.taps, kMostTaps);
  if (g[x].cols != (op.gated ? 3 : 1) * op.channels)
    fail("{}: cannot convolve {} channels of {} columns", s.name, op.channels, g[x].cols);
  const auto flat = [&](const char* name, int64_t size, std::vector<int64_t> shape, Initial initial) {
    const Piece whole{.name = (s / name).name, .rows = 1, .cols = size, .shape = std::move(shape)};
    return g.use(g.add(Parameter{Parameter::Role::vector, 1, size, {whole}, initial}));
  };
  CausalConvOp::Operands<Value> t{.x = x, .offsets = g.input(Input::offsets)};
  t.weight =
      flat("weight", op.channels * op.taps, {op.channels, 1, op.taps}, {Initial::Kind::normal, init_std});
  if (bias) t.bias = flat("bias", op.channels, {}, {});
  t.y = g.temporary(op.channels);
  emit(s, op, t);
  return t.y;
}

}  // namespace lathe
