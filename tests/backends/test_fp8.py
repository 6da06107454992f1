"""FP8 conversions against PyTorch's, and FP8 training against bf16."""

import subprocess

import pytest
import torch
from program import PROGRAM, lathe, metrics_of
from published import shared_data
from scoring import lathe_log_probs, random_rows, reference_log_probs, run_on_ids
from tiny_models import load

FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
each_format = pytest.mark.parametrize("name", FORMATS)
# The conformance suite holds other devices to the host's codec.
on_the_host = pytest.mark.needs("cpu")


def probe(name, task, values=None):
    program = PROGRAM.parent / "tests/fp8_probe"
    sent = b"" if values is None else values.contiguous().numpy().tobytes()
    done = subprocess.run([program, name, str(task)], input=sent, capture_output=True, check=True)
    return torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8)


def all_values(name):
    return torch.arange(256, dtype=torch.uint8).view(FORMATS[name]).float()


def saturated_codes(values, name):
    """PyTorch does not promise to saturate, so the values are clamped first. NaN passes through that."""
    largest = torch.finfo(FORMATS[name]).max
    return values.clamp(-largest, largest).to(FORMATS[name]).view(torch.uint8)


def cast(matrix, name):
    """The codes, and the inverse scale, which takes them back to values."""
    matrix = matrix.bfloat16().float()
    peak = matrix.abs().max()
    scale = torch.tensor(torch.finfo(FORMATS[name]).max) / peak if peak > 0 else torch.tensor(1.0)
    return saturated_codes(matrix * scale, name), 1 / scale


@on_the_host
@each_format
def test_all_256_codes_decode_as_pytorchs(name):
    ours, theirs = probe(name, "decode").view(torch.float32), all_values(name)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert ours[128].signbit() and not ours[0].signbit()


@on_the_host
@each_format
def test_every_code_tie_and_bf16_value_encodes_as_pytorchs(name):
    exact = all_values(name)
    ladder = exact[exact.isfinite()].sort().values
    ties = (ladder[1:] + ladder[:-1]) / 2
    every_bf16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    values = torch.cat([exact, ties, ties.nextafter(ladder[1:]), ties.nextafter(ladder[:-1]), every_bf16])
    ours, is_nan = probe(name, "encode", values), values.isnan()
    assert torch.equal(ours[~is_nan], saturated_codes(values, name)[~is_nan])
    assert ours[is_nan].view(FORMATS[name]).float().isnan().all()
    assert is_nan.any() and values.isinf().any()


@on_the_host
@each_format
@pytest.mark.parametrize("size", [0, 1e-9, 0.02, 3e5])
def test_a_cast_and_its_transpose_are_pytorchs(name, size):
    rows, padded, cols = 77, 80, 48
    matrix = torch.randn(rows, cols, generator=torch.Generator().manual_seed(0)) * size
    scale, codes, transposed = probe(name, cols, matrix).split([4, rows * cols, cols * padded])
    expected, inverse_scale = cast(matrix, name)
    assert scale.view(torch.float32).item() == inverse_scale.item()
    assert (inverse_scale == 1) == (size == 0)
    assert torch.equal(codes.view(rows, cols), expected)
    assert torch.equal(transposed.view(cols, padded), torch.nn.functional.pad(expected.T, (0, padded - rows)))


def through_e4m3(tensor):
    codes, inverse_scale = cast(tensor, "e4m3")
    return codes.view(FORMATS["e4m3"]).float() * inverse_scale


@on_the_host
def test_scores_follow_transformers_with_the_same_casts(tiny):
    """A code that falls the other way moves all that follows it, so the typical token is compared."""
    folder, rows = tiny("gpt2"), random_rows([12])
    model = load(folder)
    plain = reference_log_probs(model, rows)
    for module in model.transformer.h.modules():
        if type(module).__name__ == "Conv1D":
            module.weight.data = through_e4m3(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: through_e4m3(inputs[0]))
    expected, ours = reference_log_probs(model, rows), lathe_log_probs(rows, model=folder, dtype="fp8")
    assert (ours - expected).abs().median() < (plain - expected).abs().median() / 4


def test_sampling_runs_in_bf16_and_says_so(tiny):
    flags = {"model": tiny("gpt2"), "max_new_tokens": 8, "json": True}
    fp8, bf16 = (run_on_ids("generate", [[1, 2, 3]], dtype=dtype, **flags) for dtype in ("fp8", "bf16"))
    assert fp8 == bf16
    assert "Sampling runs in bf16" in lathe("generate", prompt="a", dtype="fp8", **flags).stderr


def pretrain(out, data, **flags):
    lathe("pretrain", data=data, tokenizer="bytes", out=out, deterministic=True, **flags)
    return [row["loss"] for row in metrics_of(out)]


def assert_resumes_like(unbroken, folder, data, stop_after, **flags):
    lathe(
        "pretrain",
        status=75,
        data=data,
        tokenizer="bytes",
        out=folder,
        deterministic=True,
        stop_after=stop_after,
        **flags,
    )
    assert pretrain(folder, data, **flags) == [row["loss"] for row in metrics_of(unbroken)]
    assert (folder / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()


def test_two_steps_and_three_more_equal_five(tmp_path):
    flags = {
        "layers": 2,
        "hidden": 32,
        "heads": 2,
        "ffn": 48,
        "seq": 20,
        "batch": 3,
        "steps": 5,
        "dtype": "fp8",
    }
    pretrain(tmp_path / "unbroken", __file__, **flags)
    assert_resumes_like(tmp_path / "unbroken", tmp_path / "resumed", __file__, 2, **flags)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_500_steps_end_within_1_percent_of_bf16_and_resume_exactly(tmp_path, seed):
    data = shared_data("tinyshakespeare.txt")
    flags = {
        "layers": 2,
        "hidden": 96,
        "heads": 3,
        "ffn": 256,
        "seq": 64,
        "batch": 8,
        "steps": 500,
        # At 3e-3 any rounding sends a run elsewhere: f32 and bf16 end up to 2.5% apart, and here 0.14%.
        "lr": 1e-3,
    }
    flags |= {"val_split": 0.05, "seed": seed}
    losses = {}
    for dtype in ("bf16", "fp8"):
        last = pretrain(tmp_path / dtype, data, dtype=dtype, **flags)[-1]
        losses[dtype] = (last, metrics_of(tmp_path / dtype, "val_loss")[-1]["val_loss"])
    print("last training and validation loss:", losses)
    assert losses["fp8"] == pytest.approx(losses["bf16"], rel=0.01)
    assert_resumes_like(tmp_path / "fp8", tmp_path / "resumed", data, 237, dtype="fp8", **flags)
