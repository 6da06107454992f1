"""Registers torch.ops.lathe.lstm.

torch.export keeps that op as one node. When it runs or is compiled, it becomes one `lstm_layer` for each
layer and direction. Only then is it known whether a backward pass will follow, and so what to save.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from lathe._native import lstm as native

DTYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
# The arguments of `lstm_layer` that have gradients. States and biases are f32, and the rest have x's type.
INPUTS = ("x", "h0", "c0", "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
LAYER_ARGUMENTS = (
    "Tensor x, Tensor h0, Tensor c0, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, "
    "Tensor? weight_hr, Tensor? batch_sizes, bool batch_first, bool reverse"
)

library = torch.library.Library("lathe", "FRAGMENT")
library.define(
    "lstm(Tensor input, Tensor? batch_sizes, Tensor h0, Tensor c0, Tensor[] weights, bool bias, "
    "float dropout, bool bidirectional, bool batch_first) -> (Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded],
)
library.define(
    f"lstm_layer({LAYER_ARGUMENTS}, bool save) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
library.define(
    f"lstm_layer_backward({LAYER_ARGUMENTS}, Tensor y, Tensor gates, Tensor cells, Tensor dy, Tensor? d_hn, "
    "Tensor? d_cn, bool[] wanted) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
_LAYER = torch.ops.lathe.lstm_layer.default


def _packed_order(batch_sizes: Tensor, tokens: int, sequences: int) -> tuple[Tensor, Tensor]:
    """Where each sequence starts, and each token's row, given how many rows each step has."""
    falls = len(batch_sizes) > 0 and batch_sizes[-1] > 0 and (batch_sizes.diff() <= 0).all()
    if not falls or batch_sizes[0] != sequences or batch_sizes.sum() != tokens:
        raise RuntimeError(f"lstm: batch_sizes must fall from {sequences} to at least 1, and sum to {tokens}")
    sequence = torch.arange(sequences, device="cpu")[:, None]
    running = sequence < batch_sizes
    offsets = torch.nn.functional.pad(running.sum(1).cumsum(0), (1, 0))
    return offsets, (batch_sizes.cumsum(0) - batch_sizes + sequence)[running]


def _regular_order(
    steps: int, sequences: int, batch_first: bool, device: Any
) -> tuple[Tensor, Tensor | None]:
    """The same for sequences of one length. With `batch_first` the rows are in order already."""
    if steps == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    tokens = steps * sequences
    offsets = torch.arange(0, tokens + 1, steps, dtype=torch.int32, device=device)
    if batch_first:
        return offsets, None
    return offsets, torch.arange(tokens, dtype=torch.int32, device=device).view(
        steps, sequences
    ).T.contiguous()


# Not for a GPU, where another stream or a captured graph could outlive an entry.
_remembered_order = functools.lru_cache(8)(_regular_order)


def _launch(arguments: tuple[Any, ...], others: dict[str, Tensor | None]) -> None:
    """Runs the backward kernel if `others` has dy, and else the forward one."""
    tensors = dict(zip(INPUTS, arguments, strict=False)) | others
    batch_sizes, batch_first, reverse = arguments[len(INPUTS) : len(INPUTS) + 3]
    x, h0, c0 = arguments[:3]
    device, tokens, sequences = x.device, x.shape[:-1].numel(), h0.shape[0]
    if batch_sizes is not None:
        steps = len(batch_sizes)
        order = _packed_order(batch_sizes, tokens, sequences)
        tensors["offsets"], tensors["rows"] = (indices.to(device, torch.int32) for indices in order)
    else:
        steps = x.shape[1 if batch_first else 0]
        order_of = _regular_order if x.is_cuda else _remembered_order
        tensors["offsets"], tensors["rows"] = order_of(steps, tokens // max(steps, 1), batch_first, device)

    dense = {name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}
    for name, tensor in dense.items():
        if tensor.device != device:
            raise RuntimeError(f"lstm: the input is on {device}, but {name} is on {tensor.device}")
    with torch.cuda.device(device) if x.is_cuda else contextlib.nullcontext():
        native.run(
            {name: (tensor.data_ptr(), tensor.nbytes) for name, tensor in dense.items()},
            "dy" in dense,
            reverse,
            tokens,
            sequences,
            steps,
            x.shape[-1],
            c0.shape[1],
            h0.shape[1],
            DTYPES[x.dtype],
            torch.get_num_threads(),
            device.index if x.is_cuda else -1,
            torch.cuda.current_stream().cuda_stream if x.is_cuda else 0,
            lambda size: torch.empty(size, dtype=torch.uint8, device=device),
        )


def _layer_outputs(*arguments: Any) -> tuple[Tensor, ...]:
    (x, h0, c0), save = arguments[:3], arguments[-1]
    rows = x.shape[:-1]
    saved_rows = rows if save else (0,)
    return (
        x.new_empty(*rows, h0.shape[1]),
        h0.new_empty(h0.shape),
        c0.new_empty(c0.shape),
        c0.new_empty(*saved_rows, 4 * c0.shape[1]),
        c0.new_empty(*saved_rows, c0.shape[1]),
    )


def _layer(*arguments: Any) -> tuple[Tensor, ...]:
    outputs = _layer_outputs(*arguments)
    names = ("y", "hn", "cn", "gates", "cells") if arguments[-1] else ("y", "hn", "cn")
    _launch(arguments, dict(zip(names, outputs, strict=False)))
    return outputs


def _layer_gradients(*arguments: Any) -> list[Tensor]:
    """The kernel adds to those of parameters, which are f32."""
    wanted = [
        (name, like) for name, like, want in zip(INPUTS, arguments, arguments[-1], strict=False) if want
    ]
    return [
        like.new_empty(like.shape) if name == "x" else like.new_zeros(like.shape, dtype=torch.float32)
        for name, like in wanted
    ]


def _layer_backward(*arguments: Any) -> list[Tensor]:
    gradients = _layer_gradients(*arguments)
    others = dict(zip(("y", "gates", "cells", "dy", "d_hn", "d_cn"), arguments[-7:-1], strict=True))
    names = (f"d_{name}" for name, want in zip(INPUTS, arguments[-1], strict=True) if want)
    _launch(arguments, others | dict(zip(names, gradients, strict=True)))
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    y, _, _, gates, cells = output
    ctx.save_for_backward(*inputs[:-3], y, gates, cells)
    ctx.batch_first, ctx.reverse, ctx.was_saved = inputs[-3:]
    ctx.mark_non_differentiable(gates, cells)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor | None, d_hn: Tensor | None, d_cn: Tensor | None, *_: Any) -> Any:
    *tensors, y, gates, cells = ctx.saved_tensors
    arguments = (*tensors, ctx.batch_first, ctx.reverse)
    if not ctx.was_saved:
        *_, gates, cells = _LAYER(*arguments, True)
    wanted = ctx.needs_input_grad[: len(INPUTS)]
    dy = torch.zeros_like(y) if dy is None else dy
    found = iter(
        torch.ops.lathe.lstm_layer_backward.default(*arguments, y, gates, cells, dy, d_hn, d_cn, wanted)
    )
    gradients = [
        _cast(next(found), like.dtype) if want else None for like, want in zip(tensors, wanted, strict=False)
    ]
    return *gradients, None, None, None, None


def _refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError("lathe.torch.LSTM has no second derivative. Use torch.nn.LSTM without cuDNN.")


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Faster than `to` when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def lstm(
    input: Tensor,
    batch_sizes: Tensor | None,
    h0: Tensor,
    c0: Tensor,
    weights: list[Tensor],
    bias: bool,
    dropout: float,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = input.dtype if input.is_cuda else torch.float32
    directions, each = 2 if bidirectional else 1, len(weights) // h0.shape[0]
    x, hn, cn = _cast(input, dtype), [], []
    for first in range(0, h0.shape[0], directions):
        if first > 0 and dropout > 0:
            x = torch.dropout(x, dropout, True)
        halves = []
        for index in range(first, first + directions):
            weight_ih, weight_hh, *rest = weights[index * each : (index + 1) * each]
            tensors = (
                x,
                *(_cast(h0[index], torch.float32), _cast(c0[index], torch.float32)),
                *(_cast(weight_ih, dtype), _cast(weight_hh, dtype)),
                *((_cast(rest[0], torch.float32), _cast(rest[1], torch.float32)) if bias else (None, None)),
                _cast(rest[-1], dtype) if len(rest) % 2 else None,
            )
            save = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
            with contextlib.nullcontext() if save else torch._C._AutoDispatchBelowAutograd():
                y, h, c, _, _ = _LAYER(*tensors, batch_sizes, batch_first, index > first, save)
            halves.append(y)
            hn.append(h)
            cn.append(c)
        x = torch.cat(halves, -1) if bidirectional else halves[0]
    h, c = (torch.stack(states) if len(states) > 1 else states[0].unsqueeze(0) for states in (hn, cn))
    return _cast(x, input.dtype), _cast(h, input.dtype), _cast(c, input.dtype)


library.impl("lstm", lstm, "CompositeImplicitAutograd")
for key in ("CPU", "CUDA"):
    library.impl("lstm_layer", _layer, key)
    library.impl("lstm_layer_backward", _layer_backward, key)
torch.library.register_fake("lathe::lstm_layer", _layer_outputs, lib=library)
torch.library.register_fake("lathe::lstm_layer_backward", _layer_gradients, lib=library)
torch.library.register_autograd("lathe::lstm_layer", _differentiate, setup_context=_save, lib=library)
torch.library.register_autograd("lathe::lstm_layer_backward", _refuse_second_derivative, lib=library)
