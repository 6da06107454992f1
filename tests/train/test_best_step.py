"""The best step, early stopping, runs that get worse, and checkpoints as models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from launching import mpirun, run
from program import command_line, lathe, metrics_of, refusal, write_rows
from safetensors.numpy import load_file


def weights_in(folder):
    return next(folder.glob("*model.safetensors")).read_bytes()


def best_step_in(out):
    return json.loads((out / "best/best.json").read_text())["step"]


@pytest.fixture
def overfitting(small_tuning, tmp_path):
    """The validation rows have only some of the training rows' answer, so their loss falls and then rises."""
    held_out = write_rows(tmp_path / "held_out.jsonl", [{"prompt": "aa", "completion": "bbbbbbcbbd"}])
    return small_tuning | {"val_data": held_out, "method": "full", "lr": 0.03, "steps": 60, "val_every": 3}


def test_the_best_step_is_kept_as_a_result_and_outlasts_resuming(overfitting, tmp_path):
    out, stopped = tmp_path / "out", tmp_path / "stopped"
    report = lathe("finetune", out=out, **overfitting).stdout
    best = min(metrics_of(out, "val_loss"), key=lambda row: row["val_loss"])["step"]
    assert 0 < best < 54
    assert best_step_in(out) == best
    assert f"The best was step {best}," in report
    lathe("finetune", out=stopped, stop_after=best, status=75, **overfitting)
    assert weights_in(stopped) == weights_in(out / "best")
    lathe("finetune", out=stopped, stop_after=57, status=75, keep=5, **overfitting)
    assert f"The best was step {best}," in lathe("finetune", out=stopped, **overfitting).stdout
    assert weights_in(stopped / "best") == weights_in(out / "best")


def test_a_best_step_after_the_last_checkpoint_is_not_lost(overfitting, tmp_path):
    out = tmp_path / "out"
    lathe("finetune", out=out, stop_after=1, status=75, **overfitting)
    shutil.copytree(out / "checkpoints", tmp_path / "early")
    lathe("finetune", out=out, **overfitting)
    best = weights_in(out / "best")
    shutil.rmtree(out / "checkpoints")
    shutil.copytree(tmp_path / "early", out / "checkpoints")
    lathe("finetune", out=out, stop_after=4, status=75, **overfitting)
    assert best_step_in(out) > 4
    assert weights_in(out / "best") == best


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.needs("mpirun"))])
def test_patience_ends_the_run(ranks, overfitting, tmp_path):
    out = tmp_path / "out"
    flags = overfitting | {"out": out, "val_every": None, "patience": 2, "save_every": 50}
    for expected in ["--patience 2 ran out", "No step was trained"]:
        assert expected in run(mpirun(ranks) + command_line("finetune", **flags)).stdout
        last = best_step_in(out) + 2 * 2  # an epoch is about two steps
        assert metrics_of(out)[-1]["step"] == last < 60
        assert [row["step"] for row in metrics_of(out, "val_loss")] == list(range(0, last + 1, 2))
    assert "--patience needs" in refusal("finetune", **flags | {"val_data": None})


def test_other_validation_data_chooses_the_best_step_anew(overfitting, tmp_path):
    lathe("finetune", out=tmp_path / "out", stop_after=57, status=75, **overfitting)
    log = lathe("finetune", out=tmp_path / "out", **overfitting | {"val_data": overfitting["data"]}).stderr
    assert "not chosen by this validation data" in log
    assert best_step_in(tmp_path / "out") >= 57


@pytest.mark.parametrize("val_split", [0.1, None])
def test_a_worse_model_does_not_replace_its_base(val_split, small_run, tmp_path):
    lathe("pretrain", out=tmp_path, steps=30, lr=0.02, **small_run)
    base = weights_in(tmp_path)
    flags = {"model": tmp_path, "out": tmp_path, "overwrite": True, "data": small_run["data"], "seq": 31}
    done = lathe("pretrain", steps=6, lr=3, val_split=val_split, **flags)
    assert "ended worse than it began" in done.stderr
    assert f"Saved to {tmp_path / 'last'}" in done.stdout
    assert weights_in(tmp_path) == base != weights_in(tmp_path / "last")
    assert "ended worse" not in lathe("pretrain", steps=6, lr=0.003, val_split=val_split, **flags).stderr
    assert weights_in(tmp_path) != base


def test_a_run_does_not_start_from_what_it_would_remove(overfitting, tmp_path):
    out = tmp_path / "out"
    lathe("finetune", out=out, save_every=60, **overfitting)
    for start in [out / "best", out / "checkpoints/step-00000060"]:
        assert "another --out" in refusal(
            "finetune", out=out, overwrite=True, **overfitting | {"model": start}
        )
    assert (
        "removing"
        in lathe(
            "finetune", out=out, overwrite=True, **overfitting | {"val_data": None, "val_every": None}
        ).stderr
    )
    assert not (out / "best").exists()


def assert_exports_alike(tmp_path, **sources):
    """Each source is a flag's name and two folders."""
    ((flag, folders),) = sources.items()
    exported = []
    for folder in folders:
        lathe("export", out=tmp_path / "exported", overwrite=True, **{flag: folder})
        exported.append({file.name: file.read_bytes() for file in (tmp_path / "exported").iterdir()})
    assert exported[0] == exported[1]


@pytest.mark.parametrize(
    "arch, ranks", [("gpt", 1), pytest.param("llama", 3, marks=pytest.mark.needs("mpirun"))]
)
def test_a_checkpoint_serves_as_a_model(arch, ranks, small_run, tmp_path):
    out, alone = tmp_path / "out", tmp_path / "alone"
    line = command_line("pretrain", out=out, arch=arch, steps=4, stop_after=2, **small_run)
    run(mpirun(ranks) + line, status=75)
    checkpoint = out / "checkpoints/step-00000002"
    assert_exports_alike(tmp_path, model=[out, shutil.copytree(checkpoint, alone)])
    # As the first release wrote it.
    shutil.rmtree(checkpoint / "model-files")
    assert_exports_alike(tmp_path, model=[out, checkpoint])
    (out / "config.json").unlink()
    assert "without config.json" in refusal("generate", model=checkpoint, prompt="a")
    shard = next(alone.glob("shard-00000*"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    assert "fails its checksum" in refusal("generate", model=alone, prompt="a")


@pytest.mark.parametrize("flags", [{}, {"lora_targets": "q_proj,v_proj,up_proj"}, {"method": "adapter-v2"}])
def test_a_checkpoint_serves_as_an_adapter(flags, small_tuning, tmp_path):
    def scores(adapter):
        return lathe("score", adapter=adapter, input=small_tuning["data"]).stdout

    out, flags = tmp_path / "out", small_tuning | flags | {"steps": 4, "lr": 0.05}
    lathe("finetune", out=out, stop_after=2, status=75, **flags)
    checkpoint, expected = out / "checkpoints/step-00000002", scores(out)
    assert weights_in(checkpoint) == weights_in(out)
    lathe("finetune", out=out, **flags)
    assert scores(checkpoint) == expected != scores(out)
    # As the first release wrote it.
    for file in checkpoint.glob("adapter_*"):
        file.unlink()
    assert scores(checkpoint) == expected
    lathe("finetune", out=tmp_path / "other", **small_tuning, steps=1, lora_alpha=3)
    moved = shutil.copytree(checkpoint, tmp_path / "other/checkpoints/step-00000002")
    assert "another run's" in refusal("score", adapter=moved, input=small_tuning["data"])


def test_a_checkpoint_of_the_first_release_serves_as_a_model(tmp_path):
    out = shutil.copytree(Path(__file__).parent / "checkpoint_v1", tmp_path / "out")
    shape = {"layers": 1, "hidden": 4, "heads": 1, "ffn": 8, "seq": 8, "batch": 4, "lr": 0.05, "steps": 6}
    lathe("pretrain", data=out / "text.txt", out=out, **shape)
    checkpoint = out / "checkpoints/step-00000003"
    lathe("export", model=checkpoint, out=tmp_path / "model")
    name = "model.embed_tokens.weight"
    shards = [load_file(file)[f"weights/{name}"] for file in sorted(checkpoint.glob("shard-*"))]
    assert (load_file(tmp_path / "model/model.safetensors")[name].ravel() == np.concatenate(shards)).all()


def test_a_run_resumes_from_any_checkpoint(small_run, tmp_path):
    out, flags = tmp_path / "out", small_run | {"steps": 6, "save_every": 2, "keep": 3}
    lathe("pretrain", out=out, **flags)
    expected, checkpoint = weights_in(out), out / "checkpoints/step-00000002"
    for folder in [tmp_path / "branch", out]:
        log = lathe("pretrain", out=folder, resume_from=checkpoint, **flags).stderr
        assert "resuming after step 2" in log
        assert weights_in(folder) == expected
    assert f"after step 2 are set aside in {out / 'set-aside-1'}" in log
    assert len(list(out.glob("set-aside-1/checkpoints/*/checkpoint.json"))) == 2


def test_a_best_step_of_version_1_is_taken_up(tmp_path):
    """The fixture's run validated at steps 0 and 2, and stopped after step 3."""
    here = Path(__file__).parent
    out = shutil.copytree(here / "best_v1", tmp_path / "out")
    first = json.loads((out / "best/best.json").read_text())["first"]
    lathe("generate", model=out / "checkpoints/step-00000003", prompt="a", max_new_tokens=1)
    shape = {"layers": 1, "hidden": 4, "heads": 1, "ffn": 8, "seq": 8, "batch": 4, "lr": 0.05, "steps": 6}
    lathe("pretrain", data=here / "checkpoint_v1/text.txt", out=out, val_split=0.2, val_every=2, **shape)
    assert [row["step"] for row in metrics_of(out, "val_loss")] == [4, 6]
    assert json.loads((out / "best/best.json").read_text())["first"] == first


def test_a_worse_adapter_does_not_replace_the_one_it_began_with(small_tuning, tmp_path):
    out, flags = tmp_path / "out", small_tuning | {"val_data": small_tuning["data"]}
    lathe("finetune", out=tmp_path / "first", steps=8, lr=0.05, save_every=8, **flags)
    lathe("finetune", out=out, adapter=tmp_path / "first/checkpoints/step-00000008", steps=1, lr=0, **flags)
    assert weights_in(out) == weights_in(tmp_path / "first")
    log = lathe("finetune", out=out, adapter=out, overwrite=True, steps=3, lr=30, **flags).stderr
    assert "ended worse" in log
    assert weights_in(out) == weights_in(tmp_path / "first") != weights_in(out / "last")
