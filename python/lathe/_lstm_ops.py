"""Registers torch.ops.lathe.lstm.

torch.export keeps that op as one node. When it runs or is compiled, it becomes one `lstm_layer` for each
layer and direction. Only then is it known whether a backward pass will follow, and so what to save. The
kernels are C++, in native/lstm.cpp. PyTorch's stable ABI has no autograd, so the gradient's rule is here.
"""

from typing import Any

import torch
from torch import Tensor

from lathe._native import InputError
from lathe._native import lstm as native

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The arguments of `lstm_layer` that have gradients. States and biases are f32, and the rest have x's type.
INPUTS = ("x", "h0", "c0", "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
LAYER_ARGUMENTS = (
    "Tensor x, Tensor? h0, Tensor? c0, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, "
    "Tensor? weight_hr, Tensor? batch_sizes, bool batch_first, bool reverse"
)
ORDER_ARGUMENTS = "Tensor? offsets=None, Tensor? rows=None"

library = torch.library.Library("lathe", "FRAGMENT")
library.define(
    "lstm(Tensor input, Tensor? batch_sizes, Tensor? h0, Tensor? c0, Tensor[] weights, bool bias, "
    "float dropout, bool bidirectional, bool batch_first) -> (Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded],
)
for _schema in (
    f"lstm_layer({LAYER_ARGUMENTS}, bool save, {ORDER_ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    # It has no gradient's rule, so a call never returns to Python.
    f"lstm_layer.inference({LAYER_ARGUMENTS}, {ORDER_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    f"lstm_layer_backward({LAYER_ARGUMENTS}, Tensor y, Tensor gates, Tensor cells, Tensor dy, Tensor? d_hn, "
    f"Tensor? d_cn, bool[] wanted, {ORDER_ARGUMENTS}) -> Tensor[]",
):
    library.define(_schema, tags=[torch.Tag.pt2_compliant_tag])
_LAYER, _INFERENCE = torch.ops.lathe.lstm_layer.default, torch.ops.lathe.lstm_layer.inference
_BACKWARD = torch.ops.lathe.lstm_layer_backward.default
# Indices of arguments.
_BATCH_FIRST, _SAVE, _WANTED = 9, 11, 17

HAS_KERNELS = native.register_kernels()


def _call(op: Any, *arguments: Any) -> Any:
    """A kernel's errors all arrive as RuntimeError. This gives them back their types."""
    try:
        return op(*arguments)
    except RuntimeError as error:
        if (text := str(error)).startswith("InputError: "):
            raise InputError(text.removeprefix("InputError: ")) from None
        if text.startswith("CUDA out of memory"):
            raise torch.OutOfMemoryError(text) from None
        raise


def _order_on_gpu(x: Tensor, batch_first: bool) -> tuple[Tensor, Tensor | None]:
    """Where each sequence starts, and each token's row.

    The kernel would copy them from the host, which waits for the GPU and cannot be part of a CUDA graph.
    """
    sequences, steps = x.shape[:2] if batch_first else (x.shape[1], x.shape[0])
    like = {"dtype": torch.int32, "device": x.device}
    offsets = torch.arange(sequences + 1, **like) * steps
    if batch_first:
        return offsets, None
    return offsets, torch.arange(steps * sequences, **like).view(steps, sequences).T.contiguous()


def _inference_outputs(*arguments: Any) -> tuple[Tensor, ...]:
    x, h0, _, weight_ih, weight_hh = arguments[:5]
    sequences = x.shape[0 if arguments[_BATCH_FIRST] else 1] if h0 is None else h0.shape[0]
    hidden, width = weight_ih.shape[0] // 4, weight_hh.shape[1]
    states = (x.new_empty(sequences, cols, dtype=torch.float32) for cols in (width, hidden))
    return x.new_empty(*x.shape[:-1], width), *states


def _layer_outputs(*arguments: Any) -> tuple[Tensor, ...]:
    y, hn, cn = _inference_outputs(*arguments)
    rows = y.shape[:-1] if arguments[_SAVE] else (0,)
    return y, hn, cn, cn.new_empty(*rows, 4 * cn.shape[1]), cn.new_empty(*rows, cn.shape[1])


def _layer_gradients(*arguments: Any) -> list[Tensor]:
    return [
        like.new_empty(like.shape, dtype=like.dtype if name == "x" else torch.float32)
        for name, like, want in zip(INPUTS, arguments, arguments[_WANTED], strict=False)
        if want
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    y, _, _, gates, cells = output
    ctx.save_for_backward(*inputs[:_BATCH_FIRST], y, gates, cells, *inputs[_SAVE + 1 :])
    ctx.batch_first, ctx.reverse, ctx.was_saved = inputs[_BATCH_FIRST : _SAVE + 1]
    ctx.mark_non_differentiable(gates, cells)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor | None, d_hn: Tensor | None, d_cn: Tensor | None, *_: Any) -> Any:
    *tensors, y, gates, cells, offsets, rows = ctx.saved_tensors
    arguments = (*tensors, ctx.batch_first, ctx.reverse)
    if not ctx.was_saved:
        *_, gates, cells = _call(_LAYER, *arguments, True, offsets, rows)
    wanted = ctx.needs_input_grad[: len(INPUTS)]
    dy = torch.zeros_like(y) if dy is None else dy
    found = iter(_call(_BACKWARD, *arguments, y, gates, cells, dy, d_hn, d_cn, wanted, offsets, rows))
    gradients = [
        _cast(next(found), like.dtype) if want else None for like, want in zip(tensors, wanted, strict=False)
    ]
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(INPUTS))


def _refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError("lathe.torch.LSTM has no second derivative. Use torch.nn.LSTM without cuDNN.")


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Faster than `to` when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _run_layer(*arguments: Any) -> tuple[Tensor, ...]:
    """y, hn and cn, from LAYER_ARGUMENTS."""
    x, *_, batch_sizes, batch_first, _ = arguments
    order = _order_on_gpu(x, batch_first) if x.is_cuda and batch_sizes is None else ()
    save = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in arguments[: len(INPUTS)]
    )
    # An exported program may be trained later.
    differentiable = save or torch.compiler.is_exporting()
    results: tuple[Tensor, ...] = (
        _call(_LAYER, *arguments, save, *order)[:3]
        if differentiable
        else _call(_INFERENCE, *arguments, *order)
    )
    return results


def _weights_of_each(weights: list[Tensor], bias: bool) -> int:
    """In each layer and direction. A projection follows the biases, and has fewer rows than the gates."""
    usual = 4 if bias else 2
    return usual + 1 if len(weights) > usual and weights[usual].shape[0] < weights[0].shape[0] else usual


def lstm(
    input: Tensor,
    batch_sizes: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: list[Tensor],
    bias: bool,
    dropout: float,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Absent states are zero, but packed input needs them."""
    f32, given = torch.float32, input.dtype
    dtype = given if input.is_cuda else f32
    directions, each = 2 if bidirectional else 1, _weights_of_each(weights, bias)
    count = len(weights) // each
    x, hn, cn = _cast(input, dtype), [], []
    for first in range(0, count, directions):
        if first > 0 and dropout > 0:
            x = torch.dropout(x, dropout, True)
        halves = []
        for index in range(first, first + directions):
            weight_ih, weight_hh, *rest = weights[index * each : (index + 1) * each]
            y, h, c = _run_layer(
                x,
                *(None if state is None else _cast(state[index], f32) for state in (h0, c0)),
                *(_cast(weight_ih, dtype), _cast(weight_hh, dtype)),
                *((_cast(rest[0], f32), _cast(rest[1], f32)) if bias else (None, None)),
                _cast(rest[-1], dtype) if len(rest) % 2 else None,
                *(batch_sizes, batch_first, index > first),
            )
            halves.append(y)
            hn.append(h)
            cn.append(c)
        x = torch.cat(halves, -1) if bidirectional else halves[0]
    h, c = (torch.stack(hn), torch.stack(cn)) if count > 1 else (hn[0].unsqueeze(0), cn[0].unsqueeze(0))
    return _cast(x, given), _cast(h, given), _cast(c, given)


def _pytorchs_lstm(
    input: Tensor,
    batch_sizes: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: list[Tensor],
    bias: bool,
    dropout: float,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The same op for a PyTorch that cannot take the kernels, so that saved exports still run."""
    count = len(weights) // _weights_of_each(weights, bias)
    if h0 is None:
        sizes = (count, input.shape[0 if batch_first else 1])
        h0, c0 = (
            input.new_zeros(*sizes, weights[1].shape[1]),
            input.new_zeros(*sizes, weights[1].shape[0] // 4),
        )
    layers = count // 2 if bidirectional else count
    rest = ((h0, c0), weights, bias, layers, dropout, dropout > 0 or torch.is_grad_enabled(), bidirectional)
    y, hn, cn = (
        torch.lstm(input, *rest, batch_first)
        if batch_sizes is None
        else torch.lstm(input, batch_sizes, *rest)
    )
    return y, hn, cn


library.impl("lstm", lstm if HAS_KERNELS else _pytorchs_lstm, "CompositeImplicitAutograd")
torch.library.register_fake("lathe::lstm_layer", _layer_outputs, lib=library)
torch.library.register_fake("lathe::lstm_layer.inference", _inference_outputs, lib=library)
torch.library.register_fake("lathe::lstm_layer_backward", _layer_gradients, lib=library)
torch.library.register_autograd("lathe::lstm_layer", _differentiate, setup_context=_save, lib=library)
torch.library.register_autograd("lathe::lstm_layer_backward", _refuse_second_derivative, lib=library)
