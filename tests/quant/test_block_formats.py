"""The table of block formats against the gguf package, and against PyTorch where GGUF has no such type."""

import subprocess

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from program import PROGRAM

GGUF_FORMATS = [
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
    "F32",
    "F16",
    "BF16",
]


def unpack(name, blocks):
    """The format's GGUF type, and the values that Lathe reads."""
    line = [PROGRAM.parent / "tests/blocks_probe", name]
    output = subprocess.run(line, input=blocks.tobytes(), capture_output=True, check=True).stdout
    return np.frombuffer(output[:4], np.int32)[0], np.frombuffer(output[4:], "f").reshape(len(blocks), -1)


def random_bytes(*shape):
    return np.random.default_rng(1).integers(0, 256, shape, np.uint8)


def assert_same_bits(ours, theirs):
    """The signs of zeros count, and the payloads of NaNs do not."""
    bits = [np.where(np.isnan(x), np.float32("nan"), x).view(np.uint32) for x in (ours, theirs)]
    np.testing.assert_array_equal(*bits)


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_random_blocks_unpack_as_in_the_gguf_package(name):
    """Their scales include subnormals, infinities and NaNs."""
    kind = GGMLQuantizationType[name]
    blocks = random_bytes(4096, GGML_QUANT_SIZES[kind][1])
    blocks[:256] = np.arange(256, dtype=np.uint8)[:, None]
    number, values = unpack(name, blocks)
    assert number == kind.value
    with np.errstate(all="ignore"):
        assert_same_bits(values, quants.dequantize(blocks, kind))


def test_zero_points_are_subtracted_without_rounding():
    codes = random_bytes(1024, 16)
    scales = np.random.default_rng(2).normal(0, 0.01, (1024, 1)).astype("e")
    zeros = (np.arange(1024)[:, None] % 17).astype("e")
    _, values = unpack("Q4_ZP", np.hstack([scales.view(np.uint8), zeros.view(np.uint8), codes]))
    np.testing.assert_array_equal(values, scales.astype("d") * (np.hstack([codes & 15, codes >> 4]) - zeros))


def test_fp8_codes_mean_what_they_do_in_pytorch():
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    scales = np.random.default_rng(2).normal(0, 0.01, (8, 1)).astype("f")
    _, values = unpack("FP8", np.hstack([scales.view(np.uint8), codes]))
    assert_same_bits(values, torch.from_numpy(codes).view(torch.float8_e4m3fn).float().numpy() * scales)
