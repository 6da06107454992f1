"""PyTorch modules that run on Lathe's kernels."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lathe import _lstm_ops
from lathe._native import lstm as _native

__all__ = ["LSTM"]

# The most hidden units whose f32 recurrent weights stay in the shared memory of an H100's processor.
_MOST_ON_CHIP = 112

if not _lstm_ops.HAS_KERNELS:
    warnings.warn(
        f"Lathe's kernels need PyTorch 2.10 or later, so with {torch.__version__} its LSTM runs PyTorch's.",
        stacklevel=2,
    )


@functools.cache
def _probe(gpu: int) -> bool:
    with torch.cuda.device(gpu):
        found = _native.has_kernels_for(gpu)
    if not found:
        warnings.warn(
            f"This build of Lathe has no kernels for cuda:{gpu}, so its LSTM runs PyTorch's there. "
            "Install the CUDA toolkit, and then Lathe again.",
            stacklevel=2,
        )
    return found


@torch.compiler.assume_constant_result
def _has_kernels_for(gpu: int) -> bool:
    return _probe(gpu)


class LSTM(torch.nn.RNNBase):
    """`torch.nn.LSTM`, with the same arguments, parameters and results, as one op that compilers keep whole.

    It derives from `RNNBase` because `torch.compile` refuses every subclass of `torch.nn.LSTM`.
    """

    check_forward_args = torch.nn.LSTM.check_forward_args
    get_expected_cell_size = torch.nn.LSTM.get_expected_cell_size
    permute_hidden = torch.nn.LSTM.permute_hidden

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = (num_layers, bias, batch_first, dropout, bidirectional, proj_size, device, dtype)
        super().__init__("LSTM", input_size, hidden_size, *options)

    def forward(
        self, input: Tensor | PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        packed = isinstance(input, PackedSequence)
        if not self._runs_on_lathe(input.data if packed else input):
            theirs: tuple[Any, tuple[Tensor, Tensor]] = torch.nn.LSTM.forward(self, input, hx)
            return theirs
        if packed:
            data, batch_sizes, order, unorder = input
            hx = self._checked_states(data, hx, batch_sizes)
            output, states = self._run(data, self.permute_hidden(hx, order), batch_sizes)
            return PackedSequence(output, batch_sizes, order, unorder), self.permute_hidden(states, unorder)

        dims = input.dim()
        if dims not in (2, 3):
            raise ValueError(f"LSTM: Expected input to be 2D or 3D, got {dims}D instead")
        if hx is not None and (hx[0].dim() != dims or hx[1].dim() != dims):
            raise RuntimeError(
                f"For {'batched' if dims == 3 else 'unbatched'} {dims}-D input, hx and cx should also be "
                f"{dims}-D but got ({hx[0].dim()}-D, {hx[1].dim()}-D) tensors"
            )
        if dims == 3:
            return self._run(input, self._checked_states(input, hx))
        batch_dim = 0 if self.batch_first else 1
        input, hx = input.unsqueeze(batch_dim), None if hx is None else (hx[0][:, None], hx[1][:, None])
        output, (h, c) = self._run(input, self._checked_states(input, hx))
        return output.squeeze(batch_dim), (h[:, 0], c[:, 0])

    def _runs_on_lathe(self, data: Tensor) -> bool:
        if data.dtype not in _lstm_ops.DTYPES or not _lstm_ops.HAS_KERNELS:
            return False
        if not data.is_cuda:
            return bool(data.is_cpu)
        # Weights that do not stay on chip are left to cuDNN, except where a compiler would unroll its loop.
        suits_cudnn = self.proj_size > 0 or self.hidden_size > _MOST_ON_CHIP
        if suits_cudnn and not torch.compiler.is_compiling() and torch.backends.cudnn.is_acceptable(data):
            return False
        return bool(_has_kernels_for(data.device.index))

    def _checked_states(
        self, data: Tensor, hx: tuple[Tensor, Tensor] | None, batch_sizes: Tensor | None = None
    ) -> tuple[Tensor, Tensor] | None:
        if hx is None and batch_sizes is None:
            self.check_input(data, None)
            return None  # the kernel starts from zeros
        if hx is None:
            h, c = (
                self.get_expected_hidden_size(data, batch_sizes),
                self.get_expected_cell_size(data, batch_sizes),
            )
            like = {"dtype": data.dtype, "device": data.device}
            hx = torch.zeros(h, **like), torch.zeros(c, **like)
        self.check_forward_args(data, hx, batch_sizes)
        return hx

    def _run(
        self, data: Tensor, hx: tuple[Tensor, Tensor] | None, batch_sizes: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        device = "cuda" if data.is_cuda else "cpu"
        if torch.is_autocast_enabled(device):
            data = data.to(torch.get_autocast_dtype(device))
        weights = [getattr(self, name) for name in self._flat_weights_names]
        dropout = self.dropout if self.training else 0.0
        h0, c0 = (None, None) if hx is None else hx
        # Only a compiler gains from the trip through the dispatcher.
        run = torch.ops.lathe.lstm.default if torch.compiler.is_compiling() else _lstm_ops.lstm
        output, h, c = run(
            data, batch_sizes, h0, c0, weights, self.bias, dropout, self.bidirectional, self.batch_first
        )
        return output, (h, c)
