"""What is particular to Qwen3.5: extreme decays, narrow dtypes and refusals."""

import dataclasses

import pytest
import torch
from gradients import UNEVEN, finetune, loss_of
from program import metrics_of, refusal, write_rows
from scoring import assert_scores_like, random_rows
from tiny_families import all_families
from tiny_models import edit_json

FAMILY = all_families()["qwen3_5"]


@pytest.mark.parametrize("a_log", [-12.0, 8.0])
def test_heads_that_never_forget_or_forget_at_once(tmp_path, a_log):
    def adjust(model):
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.fill_(a_log)

    folder = dataclasses.replace(FAMILY, adjust=adjust).save(tmp_path)
    assert_scores_like(FAMILY.load(folder), random_rows((300, 33)), model=folder)


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_narrow_matmuls_start_near_the_exact_loss_and_learn(tmp_path, dtype):
    folder = FAMILY.save(tmp_path / "model")
    finetune(tmp_path / "out", UNEVEN, model=folder, dtype=dtype, steps=4, lr=3e-3, warmup=0)
    losses = [row["loss"] for row in metrics_of(tmp_path / "out")]
    with torch.no_grad():
        assert losses[0] == pytest.approx(loss_of(FAMILY.load(folder), UNEVEN).item(), rel=0.01)
    assert losses[-1] < losses[0] - 0.05


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_act", "gelu"),
        ("linear_num_key_heads", 3),
        ("layer_types", ["linear_attention", "sliding_attention", "linear_attention"]),
        ("layer_types", ["linear_attention"]),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, key, value):
    edit_json(FAMILY.save(tmp_path) / "config.json", **{key: value})
    assert key in refusal("generate", model=tmp_path, prompt="a")


def test_llama_adapter_is_refused(tmp_path):
    flags = {
        "data": write_rows(tmp_path / "rows.jsonl", UNEVEN),
        "out": tmp_path / "out",
        "method": "adapter",
    }
    assert "cannot take a prompt" in refusal("finetune", model=FAMILY.save(tmp_path / "model"), **flags)
