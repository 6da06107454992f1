"""What test_families.py leaves out for LFM2: its older configs, and the cache of its convolutions."""

import json

import pytest
from gradients import UNEVEN, finetune, loss_of
from program import lathe, metrics_of
from scoring import assert_close, assert_scores_like, random_rows, reference_log_probs
from serving import Server
from tiny_families import TEXT, Family, all_families
from transformers import AutoConfig


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return all_families()["lfm2"].save(tmp_path_factory.mktemp("lfm2"))


@pytest.mark.parametrize(
    "settings",
    [
        {"full_attn_idxs": [1], "block_ff_dim": 50, "block_multiple_of": 8, "tie_embedding": False},
        {"full_attn_idxs": [], "block_auto_adjust_ff_dim": False, "conv_L_cache": 1},
    ],
)
def test_the_keys_of_the_first_published_configs(tmp_path, settings):
    settings = TEXT | settings
    family = Family(config=lambda: AutoConfig.for_model("lfm2", **settings))
    family.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "lfm2"} | settings))
    assert_scores_like(family.load(tmp_path), random_rows((2, 30)), model=tmp_path)


def test_explain_shows_that_states_do_not_grow(folder):
    short, long = (
        json.loads(lathe("explain", "--for", "decode", model=folder, seq=length, batch=2, json=True).stdout)
        for length in (512, 32768)
    )
    assert short["cache"]["state"] == long["cache"]["state"]
    assert long["cache"]["state"]["layers"] == 2
    assert long["cache"]["full"]["bytes"] == 64 * short["cache"]["full"]["bytes"]
    assert long["memory"]["kv_cache"] == sum(part["bytes"] for part in long["cache"].values())


def test_a_server_resumes_from_a_snapshot_and_gives_its_slots_back(folder):
    reference, [ids] = all_families()["lfm2"].load(folder), random_rows((150,))
    with Server(model=folder, context=200, batch=2) as server:
        for prompt in (ids[:130], ids):
            for choice in server.complete(
                prompt, {"ignore_eos": True}, max_tokens=5, logprobs=0, n=3
            ).choices:
                expected = reference_log_probs(reference, [prompt + choice.token_ids])
                assert_close(choice.logprobs.token_logprobs, expected[-5:])
        metrics = server.metrics()
    assert metrics["reused_tokens_total"] == 3 * 128
    assert (metrics["state_slots"], metrics["state_slots_used"]) == (5, 0)


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_lower_precisions_give_nearly_the_loss(folder, tmp_path, dtype):
    [row, *_] = metrics_of(finetune(tmp_path, UNEVEN, model=folder, method="full", dtype=dtype))
    exact = loss_of(all_families()["lfm2"].load(folder), UNEVEN).item()
    assert row["loss"] == pytest.approx(exact, rel=2**-8 if dtype == "bf16" else 2**-4)


def test_llama_adapter_starts_as_the_model_and_learns(folder, tmp_path):
    finetune(tmp_path, UNEVEN, model=folder, method="adapter-v2", steps=3, lr=3e-3, warmup=0)
    losses = [row["loss"] for row in metrics_of(tmp_path)]
    assert losses[0] == pytest.approx(loss_of(all_families()["lfm2"].load(folder), UNEVEN).item(), abs=1e-4)
    assert losses[-1] < losses[0]
