"""Lathe's int8 and int4 blocks, and transformers models with the weights that they hold."""

import subprocess

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from program import PROGRAM
from tiny_models import load
from transformers.pytorch_utils import Conv1D

BLOCK = 32
GGUF_TYPES = {"int8": GGMLQuantizationType.Q8_0, "int4": GGMLQuantizationType.Q4_0}


def encode(matrix, kind):
    """Lathe's blocks as GGUF's bytes, and the values that Lathe reads from them."""
    line = [PROGRAM.parent / "tests/blocks_probe", kind, *map(str, matrix.shape)]
    output = subprocess.run(line, input=matrix.tobytes(), capture_output=True, check=True).stdout
    blocks, values = output[: -matrix.nbytes], output[-matrix.nbytes :]
    return np.frombuffer(blocks, np.uint8).reshape(len(matrix), -1), np.frombuffer(values, "f").reshape(
        matrix.shape
    )


def round_inputs(_, inputs):
    blocks = inputs[0].unflatten(-1, (-1, BLOCK))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / step).round() * step).flatten(-2)


@torch.no_grad()
def load_quantized(folder, kind, rounded_inputs=False):
    model = load(folder)
    tables = {model.get_input_embeddings(), model.get_output_embeddings()}
    linears = {module for module in model.modules() if isinstance(module, torch.nn.Linear | Conv1D)}
    quantized = {}
    for module in tables | linears:
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        if weight.shape[1] % BLOCK == 0:
            own_kind = "int8" if module in tables else kind
            blocks, _ = encode(weight.detach().numpy(), own_kind)
            quantized[weight] = torch.tensor(quants.dequantize(blocks, GGUF_TYPES[own_kind]))
            if rounded_inputs and module in linears:
                module.register_forward_pre_hook(round_inputs)
    for weight, values in quantized.items():
        weight.copy_(values)
    return model
