"""--kv-cache-dtype int8 through the command line, the server and the Python package."""

import json

import lathe as package
import numpy as np
import pytest
from program import DEVICE, lathe, refusal
from published import SMOLLM2, hub_model, shared_data
from sampling_models import save_random
from serving import Server

IDS = np.random.default_rng(0).integers(0, 256, 300).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("random"))


def load(model, **options):
    return package.Model(model, device=DEVICE, dtype="f32", **options)


def extended(cache, sequence, ids):
    return np.from_dlpack(cache.extend([(sequence, ids)], logits="all"))


def log_probs(loaded, ids):
    cache = package.Cache(loaded, sequences=1, length=len(ids))
    logits = extended(cache, cache.sequence(), ids)
    logits = logits - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def divergence(expected, actual):
    """The mean KL divergence of a token's distribution."""
    return (np.exp(expected) * (expected - actual)).sum(1, dtype="d").mean()


def test_it_takes_half_of_the_memory_of_bf16():
    def cache_bytes(kind):
        done = lathe(
            "explain", "--for", "decode", shape="llama-7b", dtype="bf16", kv_cache_dtype=kind, json=True
        )
        full = json.loads(done.stdout)["cache"]["full"]
        return full["bytes"] / full["blocks"]

    # A head of 128 codes has an f32 scale.
    assert cache_bytes("int8") / cache_bytes("auto") == (128 + 4) / 256


def test_it_moves_a_random_model_less_than_int8_weights_do(model):
    exact = log_probs(load(model), IDS)
    of_cache = divergence(exact, log_probs(load(model, kv_cache_dtype="int8"), IDS))
    assert 1e-6 < of_cache < divergence(exact, log_probs(load(model, quantize="int8"), IDS))


@pytest.mark.long
def test_a_real_model_keeps_its_quality():
    folder = hub_model(SMOLLM2)
    loaded = load(folder)
    ids = loaded.encode(shared_data("wikitext2-valid.txt").read_text()[:8000])[:768]
    exact = log_probs(loaded, ids)
    rounded = log_probs(load(folder, kv_cache_dtype="int8"), ids)
    of_weights = divergence(exact, log_probs(load(folder, quantize="int8"), ids))
    added = np.exp((exact - rounded)[np.arange(len(ids) - 1), ids[1:]].mean()) - 1
    of_cache = divergence(exact, rounded)
    print(f"divergence {of_cache:.5f}, of int8 weights {of_weights:.5f}; perplexity {added:+.2%}")
    assert of_cache < of_weights
    assert abs(added) < 0.005


def test_forks_and_roll_backs_equal_one_pass(model):
    loaded = load(model, kv_cache_dtype="int8")
    other = package.Cache(loaded)
    expected = extended(other, other.sequence(), IDS)
    cache = package.Cache(loaded)
    first = cache.sequence()
    extended(cache, first, IDS[:131])
    second = first.fork()
    extended(cache, first, IDS[:90])  # over the rest of the page that the two shared
    np.testing.assert_allclose(extended(cache, second, IDS[131:]), expected[131:], atol=1e-4)
    first.truncate(77)
    np.testing.assert_allclose(extended(cache, first, IDS[77:]), expected[77:], atol=1e-4)


def test_generate_and_the_prefix_cache_of_the_server_agree(model):
    prompt = "The otter swims. " * 12
    flags = {"prompt": prompt, "raw": True, "temperature": 0, "max_new_tokens": 8, "json": True}
    exact, rounded = (
        json.loads(lathe("generate", model=model, kv_cache_dtype=kind, **flags).stdout)
        for kind in ("auto", "int8")
    )
    assert rounded["logprobs"] != exact["logprobs"]
    with Server(model=model, kv_cache_dtype="int8") as server:
        answers = [server.complete(prompt, temperature=0, max_tokens=8, logprobs=0) for _ in range(2)]
    assert answers[1].usage.prompt_tokens_details.cached_tokens >= 192
    for answer in answers:
        assert answer.choices[0].logprobs.token_logprobs == pytest.approx(rounded["logprobs"], abs=1e-4)


def test_other_types_are_refused(model):
    assert "int8" in refusal("generate", model=model, prompt="a", kv_cache_dtype="fp8")
