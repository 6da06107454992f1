"""int8 and int4 against the gguf package's blocks, and against transformers on the weights they hold."""

import numpy as np
import pytest
import torch
from gguf import quants
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from program import lathe
from quantized import BLOCK, GGUF_TYPES, encode, load_quantized
from scoring import (
    F32_TOLERANCE,
    assert_scores_like,
    lathe_log_probs,
    random_rows,
    reference_log_probs,
    run_on_ids,
)

MODELS = ["llama-biases", "qwen3", "gpt2"]


def through_gguf(matrix, kind):
    return quants.dequantize(quants.quantize(matrix, GGUF_TYPES[kind]), GGUF_TYPES[kind])


@pytest.mark.parametrize("kind", GGUF_TYPES)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    arrays("f", st.sampled_from([(1, 32), (3, 64)]), elements=st.floats(-1, 1, width=32)),
    st.integers(-24, 16),
)
def test_gguf_reads_our_blocks_as_we_do(kind, matrix, exponent):
    matrix = np.ldexp(matrix, exponent)
    blocks, values = encode(matrix, kind)
    np.testing.assert_array_equal(quants.dequantize(blocks, GGUF_TYPES[kind]), values)

    # No block is worse than gguf's by the measure that the int4 scale is fitted to. The fit rounds the
    # measure's weights by up to a 16th, and the values to 2^-11 of the largest; f16 then rounds the scale.
    original = matrix.reshape(-1, BLOCK).astype("d")
    largest = np.abs(original).max(1)
    weights = 1 + 4 * np.square(original / np.maximum(largest, 1e-300)[:, None])
    with np.errstate(all="ignore"):
        errors = [decoded.reshape(-1, BLOCK) - original for decoded in (values, through_gguf(matrix, kind))]
    ours, theirs = (np.sqrt(np.average(error**2, 1, weights)) for error in errors)
    assert (ours <= theirs * (17 / 15) ** 0.5 + largest * 2.0**-9 + 127 * 2.0**-25).all()


@pytest.mark.parametrize("kind", GGUF_TYPES)
@pytest.mark.parametrize("freedom", [3, 100], ids=["heavy tails", "nearly normal"])
def test_our_blocks_lose_less_than_ggufs(kind, freedom):
    matrix = np.random.default_rng(1).standard_t(freedom, (64, 512)).astype("f") * 0.02
    ours, theirs = (
        np.square(values - matrix).sum() for values in (encode(matrix, kind)[1], through_gguf(matrix, kind))
    )
    assert ours < theirs


@pytest.mark.parametrize("kind", GGUF_TYPES)
@pytest.mark.parametrize("name", MODELS)
def test_reference_backend(tiny, name, kind):
    flags = {"model": tiny(name), "quantize": kind, "device": "reference"}
    assert_scores_like(load_quantized(tiny(name), kind), random_rows((2, 40)), **flags)


@pytest.mark.parametrize("kind", GGUF_TYPES)
@pytest.mark.parametrize("name", MODELS)
def test_the_cpu_also_rounds_inputs(tiny, name, kind):
    """Now and then an input lies so near a tie that the two round it apart, and its row differs."""
    model, rows = load_quantized(tiny(name), kind, rounded_inputs=True), random_rows([3] * 20)
    flags = {"model": tiny(name), "quantize": kind, "device": "cpu"}
    samples = run_on_ids("generate", rows, max_new_tokens=2, ignore_eos=True, json=True, **flags)
    rows = [sample["prompt_ids"] + sample["ids"] for sample in samples]
    expected = reference_log_probs(model, rows).view(len(rows), -1)
    scored, sampled = (
        lathe_log_probs(rows, **flags).view_as(expected),
        [sample["logprobs"] for sample in samples],
    )
    for errors in (scored - expected, torch.tensor(sampled) - expected[:, -2:]):
        assert errors.abs().median() < F32_TOLERANCE


def test_a_width_that_is_not_whole_blocks_is_noted(tiny):
    notes = {
        name: lathe("generate", model=tiny(name), prompt="a", max_new_tokens=1, quantize="int4").stderr
        for name in ("llama", "gpt2")
    }
    assert "model.layers.0.mlp.down_proj.weight is not quantized, because its width of 136" in notes["llama"]
    assert "not quantized" not in notes["gpt2"]
