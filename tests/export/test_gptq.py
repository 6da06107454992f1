"""Calibrated quantization against GPTQ as its paper states it, in PyTorch."""

import json

import numpy as np
import pytest
import torch
from gguf_files import PROSE, expected_tensors, export, lathe_ids, tensors_of
from lora import ROWS, save_peft_adapter
from program import lathe, refusal
from published import SMOLLM2, hub_model, shared_data
from quantized import encode
from scoring import assert_close, lathe_log_probs
from tiny_models import POSITIONS, gpt2, llama, load, save_tiny_model
from transformers.pytorch_utils import Conv1D

# Wide enough for several panels of columns and several batches of rows, and for a last one that is short.
MODELS = {
    "llama": llama(intermediate_size=544, num_hidden_layers=2),
    "gpt2": gpt2(n_inner=928, n_layer=1) | {"attn_pdrop": 0.5, "resid_pdrop": 0.5},
}
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "text.txt"
    path.write_text(PROSE[: 7 * POSITIONS + 100])
    return path


def gptq(weight, hessian, kind):
    """With damping of 1%, the largest inputs first, and the scales of plain rounding."""
    blocks, plain = encode(weight.numpy(), kind)
    scales = np.ascontiguousarray(blocks.reshape(len(weight), weight.shape[1] // 32, -1)[..., :2]).view("f2")
    scales = torch.tensor(scales[..., 0]).double().repeat_interleave(32, 1)
    low, high = (torch.full_like(scales, end) for end in {"int8": (-127, 127), "int4": (-8, 7)}[kind])
    # Lathe's one addition: a block's largest value stays at the end of the range.
    largest = torch.nn.functional.one_hot(weight.unflatten(1, (-1, 32)).abs().argmax(2), 32).flatten(1).bool()
    if kind == "int4":
        high[largest] = -7
    else:
        low[largest] = high[largest] = (torch.tensor(plain) / scales)[largest]

    order = hessian.diag().argsort(stable=True).flip(0)
    damped = hessian[order][:, order] + 0.01 * hessian.diag().mean() * torch.eye(len(order))
    upper = torch.linalg.cholesky(torch.linalg.inv(damped), upper=True)
    waiting, result = weight.double()[:, order], torch.empty_like(scales)
    for k, col in enumerate(order):
        codes = (waiting[:, k] / scales[:, col]).round().clamp(low[:, col], high[:, col])
        result[:, col] = codes * scales[:, col]
        waiting[:, k:] -= torch.outer((waiting[:, k] - result[:, col]) / upper[k, k], upper[k, k:])
    return result.float()


def matrix_of(layer):
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach().contiguous()


@pytest.mark.parametrize(("name", "kind"), [("llama", "int4"), ("gpt2", "int4"), ("llama", "int8")])
@torch.no_grad()
def test_each_layer_is_rounded_as_in_the_paper(tmp_path, text, name, kind):
    base, adapter = save_tiny_model(tmp_path / "base", **MODELS[name]), tmp_path / "adapter"
    merged = save_peft_adapter(base, adapter).merge_and_unload()
    lathe("export", model=base, adapter=adapter, quantize=kind, calibration=text, out=tmp_path / "ours")

    # In the exported model, each layer gets the output of the rounded layers before it.
    ours, hessians = load(tmp_path / "ours"), {}
    layers = {n: m for n, m in ours.named_modules() if isinstance(m, torch.nn.Linear | Conv1D) and "." in n}
    for layer in layers.values():
        layer.register_forward_pre_hook(
            lambda m, x: hessians.update({m: hessians.get(m, 0) + x[0][0].double().T @ x[0][0].double()})
        )
    for window in torch.tensor(lathe_ids(base, text.read_text())[:-1]).split(POSITIONS):
        ours(window[None])

    for place, layer in layers.items():
        weight, rounded = matrix_of(merged.get_submodule(place)), matrix_of(layer)
        theirs, plain = gptq(weight, hessians[layer], kind), torch.tensor(encode(weight.numpy(), kind)[1])
        # A value that falls within a rounding error of a tie changes the rest of its row.
        assert (rounded == theirs).all(1).float().mean() > (0.9 if kind == "int4" else 0.5), place
        errors = [(values - weight).double() for values in (rounded, theirs, plain)]
        our_loss, their_loss, plain_loss = ((e @ hessians[layer] * e).sum().item() for e in errors)
        assert our_loss == pytest.approx(their_loss, rel=0.02)
        assert our_loss < plain_loss


@pytest.mark.parametrize(("kind", "dtype"), [("int4", "bf16"), ("int8", "bf16"), ("int4", "f32")])
def test_every_format_holds_the_same_blocks(tmp_path, text, kind, dtype):
    base = save_tiny_model(tmp_path / "base", **MODELS["llama"])
    flags = {"quantize": kind, "calibration": text, "dtype": dtype}
    lathe("export", model=base, out=tmp_path / "folder", **flags)
    lathe("export", model=base, format="program", out=tmp_path / "program", **flags)
    in_gguf = tensors_of(export(base, tmp_path / "model.gguf", **flags))
    for name, stored in expected_tensors(load(tmp_path / "folder")).items():
        if name.startswith("blk") and stored.ndim == 2:
            at_load = torch.tensor(encode(stored.numpy(), kind)[1])
            assert torch.equal(at_load, in_gguf[name][1])
            # These are GPTQ's codes. Only bf16's rounding and the refitted scale come between.
            assert ((at_load - stored).abs() <= stored.abs() * 2**-7).all()
    scores = [lathe_log_probs(ROWS, model=tmp_path / name, quantize=kind) for name in ("folder", "program")]
    assert_close(*scores, 0)


def test_the_reference_device_agrees(tmp_path, text):
    base = save_tiny_model(tmp_path / "base", **llama(intermediate_size=32, num_hidden_layers=1))
    flags = {"model": base, "quantize": "int4", "calibration": text, "calibration_tokens": 200}
    assert "calibrating on 200 tokens" in lathe("export", out=tmp_path / "ours", **flags).stderr
    lathe("export", out=tmp_path / "reference", device="reference", **flags)
    ours, theirs = (load(tmp_path / name).model.layers[0].self_attn.q_proj for name in ("ours", "reference"))
    assert (ours.weight == theirs.weight).all(1).float().mean() > 0.9


def test_faults_are_named(tiny, tmp_path, text):
    flags = {"model": tiny("llama"), "out": tmp_path / "out"}
    (tmp_path / "empty.txt").touch()
    assert "--quantize" in refusal("export", calibration=text, **flags)
    assert "--calibration" in refusal("export", quantize="int4", **flags)
    assert "--calibration" in refusal("export", calibration_tokens=9, **flags)
    for name in ("empty.txt", "absent.txt"):
        assert name in refusal("export", quantize="int4", calibration=tmp_path / name, **flags)
    assert not (tmp_path / "out").exists()
    (tmp_path / "short.txt").write_text("ab")
    assert "more text" in lathe("export", quantize="int4", calibration=tmp_path / "short.txt", **flags).stderr


@pytest.mark.long
def test_gptq_beats_plain_rounding_on_a_real_model(tmp_path):
    model, scored = hub_model(SMOLLM2), tmp_path / "every eighth line.txt"
    scored.write_text("".join(shared_data("wikitext2-valid.txt").read_text().splitlines(True)[::8]))
    calibration = {"calibration": shared_data("botchan.txt"), "calibration_tokens": 16384}
    lathe("export", model=model, quantize="int4", out=tmp_path, dtype=None, **calibration)
    plain, calibrated = (
        json.loads(lathe("score", model=folder, quantize="int4", input=scored, seq=512, dtype=None).stdout)
        for folder in (model, tmp_path)
    )
    print(f"\nint4 by plain rounding: {plain}\nint4 by GPTQ: {calibrated}")
    assert calibrated["perplexity"] < plain["perplexity"]
