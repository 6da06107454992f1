"""GPTQ, AWQ and FP8 safetensors. test_quantized_by_others.py has those tools' own packers."""

import functools

import pytest
import torch
from gguf_families import EXPERTS, family
from launching import run
from lora import tune
from program import refusal
from quantized_folders import ROWS, assert_loads_exactly, grid, quantize_folder
from scoring import lathe_log_probs
from tensor_ranks import GREEDY, assert_same_samples, split
from tiny_models import edit_json, llama, save_tiny_model
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("source"), **llama(intermediate_size=192))


def words(codes, order=range(8)):
    """Packs the last axis."""
    return (codes.unflatten(-1, (-1, 8))[..., list(order)].long() << 4 * torch.arange(8)).sum(-1).int()


def rounded(weight, group, act_order=False):
    scales, zeros = grid(weight, group)
    zeros[0, 0], zeros[1, 0] = 0, 15
    g_idx = (torch.randperm if act_order else torch.arange)(weight.shape[1]) // group
    codes = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, 15)
    return codes, scales, zeros, g_idx.int(), scales[:, g_idx].float() * (codes - zeros[:, g_idx])


def gptq(weight, group=32, less=1, act_order=False):
    codes, scales, zeros, g_idx, values = rounded(weight, group, act_order)
    tensors = {
        "qweight": words(codes).T,
        "qzeros": words((zeros.T - less) % 16),
        "scales": scales.T,
        "g_idx": g_idx,
    }
    return tensors | {"bias": torch.zeros(len(weight))}, values  # as AutoGPTQ saves it


def awq(weight):
    codes, scales, zeros, _, values = rounded(weight, 32)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}, values


def fp8(weight, block=None, name="weight_scale_inv"):
    rows, cols = block or weight.shape
    scales = torch.rand(-(-weight.shape[0] // rows), -(-weight.shape[1] // cols)) / 400 + 0.002
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(cols, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, name: scales if block else scales[0, 0], "input_scale": torch.ones(())}
    return tensors, codes.float() * spread


def of_transformers(weight):
    tensors, _ = fp8(weight, (16, 32))
    codes, scales = tensors["weight"], tensors["weight_scale_inv"]
    return tensors, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


CASES = {
    "gptq": (GPTQ, gptq),
    "gptq-v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, functools.partial(gptq, less=0)),
    "gptq-act-order": (GPTQ | {"desc_act": True}, functools.partial(gptq, act_order=True)),
    "gptq-small-groups": (GPTQ | {"group_size": 16}, functools.partial(gptq, group=16)),
    "gptq-some-act-order": (GPTQ, lambda weight: gptq(weight, act_order=bool(weight[0, 0] > 0))),
    "awq": (AWQ, awq),
    "fp8-tensor": ({"quant_method": "fp8"}, functools.partial(fp8, name="weight_scale")),
    "fp8-rows": ({"quant_method": "fbgemm_fp8"}, functools.partial(fp8, block=(1, 999), name="weight_scale")),
    "fp8-blocks": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, of_transformers),
    "fp8-cut-blocks": (
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        functools.partial(fp8, block=(64, 64)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_weights_keep_their_values(source, tmp_path, name):
    assert_loads_exactly(tmp_path / "model", quantize_folder(source, tmp_path / "model", *CASES[name]))


@pytest.mark.long
@pytest.mark.needs("mpirun", "cpu")
@pytest.mark.parametrize("name", ["gptq", "awq", "fp8-blocks", "gptq-act-order"])
def test_tensor_ranks_read_their_own_blocks(tmp_path, name):
    source = save_tiny_model(tmp_path / "source", **llama(intermediate_size=192, head_dim=32))
    quantize_folder(source, tmp_path / "model", *CASES[name])
    flags = GREEDY | {"model": tmp_path / "model", "prompt": "Turn the handle", "max_new_tokens": 3}
    if name == "gptq-act-order":
        assert "_proj.weight were reordered" in run(split("generate", 2, **flags), 2).stderr
    else:
        assert_same_samples(2, tolerance=0.05, **flags)  # activations are rounded to 8 bits


def test_a_width_that_is_not_whole_blocks(tmp_path):
    source = save_tiny_model(tmp_path / "source", **llama(intermediate_size=136))
    case = (GPTQ | {"group_size": 8}, functools.partial(gptq, group=8))
    assert_loads_exactly(tmp_path / "model", quantize_folder(source, tmp_path / "model", *case))


@pytest.mark.parametrize("name", ["gptq", "gptq-act-order", "gptq-some-act-order"])
def test_experts_keep_their_values(tmp_path, name):
    source = family("qwen3_moe", **EXPERTS, head_dim=16).save(tmp_path / "source")
    assert_loads_exactly(tmp_path / "model", quantize_folder(source, tmp_path / "model", *CASES[name]))


def test_an_adapter_trains_on_act_order_and_loads_again(source, tmp_path):
    quantize_folder(source, tmp_path / "model", *CASES["gptq-act-order"])
    (tmp_path / "adapter").mkdir()
    tuned = lathe_log_probs(ROWS, adapter=tune(tmp_path / "model", tmp_path / "adapter"))
    assert 0.01 < (tuned - lathe_log_probs(ROWS, model=tmp_path / "model")).abs().max() < 20


def packed(**weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "type": "int"} | weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("named", "config"),
    [
        ("bits", GPTQ | {"bits": 8}),
        ("marlin", GPTQ | {"checkpoint_format": "marlin"}),
        ("gemv", AWQ | {"version": "gemv"}),
        ("bitsandbytes", {"quant_method": "bitsandbytes"}),
        ("num_bits", packed(num_bits=8)),
        ("transform_config", packed() | {"transform_config": {"config_groups": {"u": {}}}}),
        ("nvfp4", packed() | {"format": "nvfp4-pack-quantized"}),
        ("do not fit", AWQ),
        ("no tensor is quantized", {"quant_method": "fp8"}),
    ],
)
def test_other_variants_are_refused_by_name(source, tmp_path, named, config):
    quantize_folder(source, tmp_path / "model", *CASES["gptq"])
    edit_json(tmp_path / "model/config.json", quantization_config=config)
    assert named in refusal("generate", model=tmp_path / "model", prompt="a")
