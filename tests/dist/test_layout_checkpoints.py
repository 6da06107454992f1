"""Checkpoints and results of models that are split over tensor ranks and pipeline stages."""

import json
import random
import shutil
import time

import numpy as np
import pytest
from launching import has_steps, mpirun, run, started
from program import ROOT, command_line, lathe, metrics_of, write_rows
from safetensors.numpy import load_file

pytestmark = pytest.mark.needs("mpirun", "cpu")

RUN = {"seq": 15, "batch": 4, "threads": 1}
MIXTURE = {
    "model_type": "qwen3_moe",
    "vocab_size": 257,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "moe_intermediate_size": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
long = pytest.mark.long


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text("".join(f"Turn {i} of the handle.\n" for i in range(200)))
    return file


def shape_of(family, folder):
    if family == "mixture":
        (folder / "config.json").write_text(json.dumps(MIXTURE))
        return {"shape": folder / "config.json", "tokenizer": "bytes"}
    # LLaMA's gate and up matrix is larger than what the ranks exchange at a time, and they share its KV head.
    own = {"ffn": 4200, "kv_heads": 1} if family == "llama" else {}
    return {"arch": family, "layers": 2, "hidden": 32, "heads": 4} | own


def line_on(layout, command, **flags):
    """A layout is the data, tensor and pipeline sizes, and the ZeRO stage."""
    data, tensor, pipeline, zero = layout
    flags |= {"tensor_parallel": tensor, "pipeline_parallel": pipeline, "zero": zero if data > 1 else None}
    return mpirun(data * tensor * pipeline) + command_line(command, **flags)


def losses_in(out):
    return [row["loss"] for row in metrics_of(out)]


def weights_in(out):
    return load_file(next(out.glob("*model.safetensors")))


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


MANY = [(1, 4, 1, 0), (2, 1, 2, 2), (2, 2, 2, 3), (3, 1, 1, 1), (1, 1, 1, 0), (2, 2, 1, 0)]


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("llama", [(1, 2, 2, 0), (2, 2, 1, 1)]),
        *(pytest.param(family, MANY, marks=long) for family in ("llama", "gpt", "mixture")),
    ],
)
def test_a_run_goes_on_across_layouts(family, layouts, text, tmp_path):
    # With this epsilon, AdamW does not magnify the rounding of gradients that are nearly zero.
    flags = {"data": text, "steps": 2 * len(layouts), "adam_eps": 1e-4, **RUN, **shape_of(family, tmp_path)}
    lathe("pretrain", out=tmp_path / "alone", **flags)
    out = tmp_path / "out"
    for number, layout in enumerate(layouts, 1):
        run(line_on(layout, "pretrain", out=out, stop_after=2, **flags), 75 if number < len(layouts) else 0)
    assert losses_in(out) == pytest.approx(losses_in(tmp_path / "alone"), abs=1e-4)
    assert_close(weights_in(out), weights_in(tmp_path / "alone"), 1e-5)
    # One process reads the last layout's shards as a model.
    lathe("export", model=max(out.glob("checkpoints/step-*")), out=tmp_path / "exported")
    assert_close(weights_in(tmp_path / "exported"), weights_in(out), 0)


@long
@pytest.mark.parametrize("family", ["llama", "gpt"])
def test_an_adapter_goes_on_across_layouts(family, text, tmp_path):
    lathe("pretrain", data=text, out=tmp_path / "base", steps=2, **RUN, **shape_of(family, tmp_path))
    rows = [{"prompt": "a" * i, "completion": "b" * (9 - i)} for i in range(1, 8)]
    flags = {"model": tmp_path / "base", "data": write_rows(tmp_path / "rows.jsonl", rows), "threads": 1}
    flags |= {"batch": 4, "steps": 6, "lr": 1e-2, "adam_eps": 1e-4}
    lathe("finetune", out=tmp_path / "alone", **flags)
    for layout, status in [((1, 4, 1, 0), 75), ((1, 2, 2, 0), 75), ((2, 2, 1, 3), 0)]:
        run(line_on(layout, "finetune", out=tmp_path / "out", stop_after=2, **flags), status)
    assert losses_in(tmp_path / "out") == pytest.approx(losses_in(tmp_path / "alone"), abs=1e-4)
    assert_close(weights_in(tmp_path / "out"), weights_in(tmp_path / "alone"), 1e-4)


@long
def test_a_finetuning_checkpoint_of_the_first_release_resumes_on_other_ranks(tmp_path):
    """Its model has one layer and one head, so only the data can be split."""
    shutil.copytree(ROOT / "tests/train/finetune_v1", tmp_path, dirs_exist_ok=True)
    out, flags = tmp_path / "out", {"model": tmp_path / "model", "data": tmp_path / "chats.jsonl"}
    flags |= {"val_split": 0.25, "val_every": 2, "batch": 2, "steps": 6, "lr": 0.05, "threads": 1}
    done = run(line_on((2, 1, 1, 3), "finetune", out=out, lora_rank=2, lora_dropout=0.1, **flags))
    assert "resuming after step 3" in done.stderr
    for key, expected in json.loads((tmp_path / "losses.json").read_text()).items():
        found = [row[key] for row in metrics_of(out, key) if row["step"] > 3]
        assert found == pytest.approx(expected, abs=1e-4)


@long
def test_a_pretraining_checkpoint_of_the_first_release_resumes_on_other_ranks(tmp_path):
    shutil.copytree(ROOT / "tests/train/checkpoint_v1", tmp_path, dirs_exist_ok=True)
    shape = {"layers": 1, "hidden": 4, "heads": 1, "ffn": 8, "seq": 8, "batch": 4, "lr": 0.05, "steps": 6}
    run(line_on((3, 1, 1, 2), "pretrain", data=tmp_path / "text.txt", out=tmp_path, **shape))
    assert losses_in(tmp_path) == pytest.approx(json.loads((tmp_path / "losses.json").read_text()), abs=1e-4)


@pytest.mark.parametrize(("saved", "layout"), [("released", (1, 2, 2, 0)), ("split", (1, 1, 1, 0))])
def test_a_frozen_checkpoint_resumes_on_another_layout(saved, layout, tmp_path):
    """The first release wrote `released` and the losses. `split` is of 2 tensor ranks in 2 stages."""
    frozen = ROOT / "tests/dist/layout_v1"
    shutil.copytree(frozen / saved, tmp_path, dirs_exist_ok=True)
    shape = {"layers": 2, "hidden": 4, "heads": 2, "ffn": 8, "seq": 8, "batch": 4, "lr": 0.05, "steps": 6}
    done = run(line_on(layout, "pretrain", data=frozen / "text.txt", out=tmp_path, threads=1, **shape))
    assert "resuming after step 3" in done.stderr
    assert losses_in(tmp_path) == pytest.approx(json.loads((frozen / "losses.json").read_text()), abs=1e-4)


@long
@pytest.mark.parametrize(("family", "layout"), [("gpt", (1, 2, 2, 0)), ("llama", (2, 2, 1, 2))])
def test_kills_change_no_bit(family, layout, text, tmp_path):
    """Every step is saved and only one checkpoint is kept, so most kills land in a save."""
    flags = {"data": text, "steps": 12, "save_every": 1, "keep": 1, **RUN, **shape_of(family, tmp_path)}
    whole, chance = tmp_path / "whole", random.Random(0)
    run(line_on(layout, "pretrain", out=whole, **flags))
    for number in range(4):
        out = tmp_path / str(number)
        with started(line_on(layout, "pretrain", out=out, **flags)) as launcher:
            steps = chance.randint(1, 11)
            while not has_steps(out, steps) and launcher.poll() is None:
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.01))
        run(line_on(layout, "pretrain", out=out, **flags))
        assert losses_in(out) == losses_in(whole)
        assert_close(weights_in(out), weights_in(whole), 0)


@long
def test_a_rank_that_cannot_write_its_shard_still_serves_the_others(text, tmp_path):
    flags = {"data": text, "steps": 4, "save_every": 2, **RUN, **shape_of("gpt", tmp_path)}
    (tmp_path / "checkpoints/step-00000002/shard-00001-of-00002.safetensors/in-the-way").mkdir(parents=True)
    line = line_on((1, 2, 1, 0), "pretrain", out=tmp_path, rank_timeout=10, **flags)
    assert "the checkpoint was not saved" in run(line).stderr
    assert (tmp_path / "checkpoints/step-00000004/checkpoint.json").exists()
