// The kernels of the PyTorch ops that lathe/_lstm_ops.py defines.
#include <array>

#include "backends/cuda/external_stream.h"
#include "bindings.h"
#include "core/error.h"
#include "lstm_layer.h"
#include "torch_launch.h"

namespace lathe::python::torch {
namespace {

// The last arguments of every schema.
void take_order(Arguments& arguments, LstmLayer& layer) {
  TensorHandle offsets = arguments.optional_tensor(), rows = arguments.optional_tensor();
  layer.measure(std::move(offsets), std::move(rows));
}

// y, hn and cn, and with `save` the gates and the cells.
std::array<TensorHandle, 5> run_forward(const LstmLayer& layer, bool save) {
  const auto make = [&](std::vector<int64_t> sizes, DType dtype = DType::f32) {
    return TensorHandle::empty(std::move(sizes), dtype, layer.device);
  };
  const int64_t tokens = layer.tokens, sequences = layer.sequences, hidden = layer.hidden,
                width = layer.width;
  Args<LstmOp> t = layer.operands<LstmOp>();
  std::array<TensorHandle, 5> results{make(layer.by_token(width), layer.type), make({sequences, width}),
                                      make({sequences, hidden})};
  if (save) {
    results[3] = make(layer.by_token(4 * hidden));
    results[4] = make(layer.by_token(hidden));
  }
  t.bias_ih = layer.view("bias_ih", layer.bias_ih, 1, 4 * hidden);
  t.bias_hh = layer.view("bias_hh", layer.bias_hh, 1, 4 * hidden);
  t.y = layer.view("y", results[0], tokens, width, layer.type);
  t.hn = layer.view("hn", results[1], sequences, width);
  t.cn = layer.view("cn", results[2], sequences, hidden);
  t.gates = layer.view("gates", results[3], tokens, 4 * hidden);
  t.cells = layer.view("cells", results[4], tokens, hidden);
  if (tokens > 0)
    launch(layer.device, LstmOp{layer.type, layer.reverse}, as_list<LstmOp, Tensor>(t), {layer.longest});
  return results;
}

void lstm_layer(Boxed* stack) {
  Arguments arguments(stack);
  LstmLayer layer(arguments);
  const bool save = arguments.flag();
  take_order(arguments, layer);
  std::array<TensorHandle, 5> results = run_forward(layer, save);
  if (!save) {
    results[3] = TensorHandle::empty({0, 4 * layer.hidden}, DType::f32, layer.device);
    results[4] = TensorHandle::empty({0, layer.hidden}, DType::f32, layer.device);
  }
  for (TensorHandle& result : results) *stack++ = result.release();
}

void lstm_layer_inference(Boxed* stack) {
  Arguments arguments(stack);
  LstmLayer layer(arguments);
  take_order(arguments, layer);
  std::array<TensorHandle, 5> results = run_forward(layer, false);
  for (TensorHandle& result : std::span(results).first<3>()) *stack++ = result.release();
}

void lstm_layer_backward(Boxed* stack) {
  Arguments arguments(stack);
  LstmLayer layer(arguments);
  const TensorHandle y = arguments.tensor(), gates = arguments.tensor(), cells = arguments.tensor(),
                     dy = arguments.tensor(), d_hn = arguments.optional_tensor(),
                     d_cn = arguments.optional_tensor();
  const std::vector<bool> wanted = arguments.flags();
  take_order(arguments, layer);

  const int64_t tokens = layer.tokens, sequences = layer.sequences, hidden = layer.hidden,
                width = layer.width;
  Args<LstmBackwardOp> t = layer.operands<LstmBackwardOp>();
  t.y = layer.view("y", y, tokens, width, layer.type);
  t.gates = layer.view("gates", gates, tokens, 4 * hidden);
  t.cells = layer.view("cells", cells, tokens, hidden);
  t.dy = layer.view("dy", dy, tokens, width, layer.type);
  t.d_hn = layer.view("d_hn", d_hn, sequences, width);
  t.d_cn = layer.view("d_cn", d_cn, sequences, hidden);

  std::vector<TensorHandle> gradients;
  // In the order of the arguments. The kernel adds to those of parameters, which are f32.
  const auto gradient = [&](const char* name, const TensorHandle& of, int64_t rows, int64_t cols) {
    const size_t index = gradients.size();
    const DType dtype = index == 0 ? layer.type : DType::f32;
    const auto make = index == 0 ? TensorHandle::empty : TensorHandle::zeros;
    gradients.push_back(of && wanted.at(index) ? make(of.sizes(), dtype, layer.device) : TensorHandle());
    return layer.view(name, gradients.back(), rows, cols, dtype);
  };
  t.dx = gradient("x", layer.x, tokens, layer.input);
  t.d_h0 = gradient("h0", layer.h0, sequences, width);
  t.d_c0 = gradient("c0", layer.c0, sequences, hidden);
  t.d_weight_ih = gradient("weight_ih", layer.weight_ih, 4 * hidden, layer.input);
  t.d_weight_hh = gradient("weight_hh", layer.weight_hh, 4 * hidden, width);
  t.d_bias_ih = gradient("bias_ih", layer.bias_ih, 1, 4 * hidden);
  t.d_bias_hh = gradient("bias_hh", layer.bias_hh, 1, 4 * hidden);
  t.d_weight_hr = gradient("weight_hr", layer.weight_hr, width, hidden);
  const LstmBackwardOp op{{layer.type, layer.reverse}};
  if (tokens > 0) launch(layer.device, op, as_list<LstmBackwardOp, Tensor>(t), {layer.longest});
  *stack = release_list(gradients);
}

// PyTorch turns every exception into a RuntimeError, so the message carries the type to _lstm_ops.py.
template <void (*kRun)(Boxed*)>
void boxed(Boxed* stack, uint64_t, uint64_t) {
  try {
    kRun(stack);
  } catch (const InputError& error) {
    fail("InputError: {}", error.what());
  }
}

bool register_lstm_kernels() {
  if (!has_stable_abi()) return false;
  for (const char* key : {"CPU", "CUDA"}) {
    register_kernel(key, "lstm_layer", boxed<lstm_layer>);
    register_kernel(key, "lstm_layer.inference", boxed<lstm_layer_inference>);
    register_kernel(key, "lstm_layer_backward", boxed<lstm_layer_backward>);
  }
  return true;
}

const Bindings kLstmBindings([](nb::module_& module) {
  nb::module_ lstm = module.def_submodule("lstm");
  lstm.def("has_kernels_for", cuda::has_kernels_for);
  lstm.def("register_kernels", register_lstm_kernels);
});

}  // namespace
}  // namespace lathe::python::torch
