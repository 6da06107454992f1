"""Layers that AutoRound and compressed-tensors pack have, in Lathe, the values that those tools unpack."""

import importlib

import pytest
import torch
from quantized_folders import assert_loads_exactly, grid, quantize_folder
from tiny_models import llama, save_tiny_model

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("source"), **llama(intermediate_size=192))


def linear_of(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


@pytest.mark.parametrize(("layout", "module"), [("gptq", "qlinear_torch_zp"), ("gptq_v2", "qlinear_torch")])
def test_gptq(source, tmp_path, layout, module):
    def quantize(weight):
        kind = importlib.import_module(f"auto_round_extension.torch.{module}").QuantLinear
        layer, (scales, zeros) = kind(4, 32, *weight.shape[::-1], bias=False), grid(weight, 32)
        layer.device = "cpu"
        layer.pack(linear_of(weight), scales.float(), zeros, device="cpu")
        tensors = {key: value.clone() for key, value in layer.state_dict().items()}
        return tensors, layer.float()(torch.eye(weight.shape[1])).T

    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": layout}
    assert_loads_exactly(tmp_path / "model", quantize_folder(source, tmp_path / "model", config, quantize))


def test_awq(source, tmp_path):
    awq = importlib.import_module("auto_round.export.export_to_awq.utils")

    def quantize(weight):
        scales, zeros = (values.T.contiguous() for values in grid(weight, 32))
        layer = awq.WQLinear_GEMM.from_linear(linear_of(weight), 4, 32, False, scales.float(), zeros, "cpu")
        return layer.state_dict(), awq.dequantize_gemm(
            layer.qweight, layer.qzeros, layer.scales.float(), 4, 32
        ).T

    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    assert_loads_exactly(tmp_path / "model", quantize_folder(source, tmp_path / "model", config, quantize))


INT4, FP8 = {"num_bits": 4, "type": "int"}, {"num_bits": 8, "type": "float"}


@pytest.mark.parametrize(
    "weights",
    [
        INT4 | {"strategy": "group", "group_size": 32},
        INT4 | {"strategy": "group", "group_size": 32, "symmetric": False},
        INT4 | {"strategy": "channel"},
        FP8 | {"strategy": "tensor"},
        FP8 | {"strategy": "channel"},
        FP8 | {"strategy": "block", "block_structure": [32, 32]},
    ],
    ids=lambda weights: "-".join(map(str, weights.values())),
)
def test_compressed_tensors(source, tmp_path, weights):
    compressors = importlib.import_module("compressed_tensors.compressors")
    schemes = importlib.import_module("compressed_tensors.quantization")
    is_int, strategy = weights["type"] == "int", weights["strategy"]
    layout = "pack-quantized" if is_int else "float-quantized"
    scheme = schemes.QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = compressors.BaseCompressor.get_value_from_registry(layout)

    def quantize(weight):
        out, blocks = len(weight), weight.shape[1] // 32
        shape = {"tensor": [1], "channel": [out, 1], "group": [out, blocks], "block": [out // 32, blocks]}
        scales = (1 + torch.rand(shape[strategy])).bfloat16().float() / (16 if is_int else 512)
        state = {"weight": weight, "weight_scale": scales}
        if not weights.get("symmetric", True):
            state["weight_zero_point"] = torch.randint(-3, 4, scales.shape, dtype=torch.int8)
        tensors = compressor.compress(state, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    assert_loads_exactly(tmp_path / "model", quantize_folder(source, tmp_path / "model", config, quantize))
