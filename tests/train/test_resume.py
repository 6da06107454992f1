"""Runs that are killed, stopped or out of disk go on to the result of an unbroken one."""

import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
from launching import has_steps, mpirun, run, started, wait_until
from program import command_line, lathe, metrics_of, refusal, rows_of, write_rows
from safetensors.numpy import load_file

SHAPE = {"arch": "gpt", "layers": 2, "hidden": 64, "heads": 2, "seq": 31, "batch": 4}
FIXTURE = Path(__file__).parent / "checkpoint_v1"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text("".join(f"Turn {i} of the handle.\n" for i in range(200)))
    return file


def result_in(out):
    losses = [(row["step"], row["loss"]) for row in metrics_of(out)]
    return next(out.glob("*model.safetensors")).read_bytes(), losses


def kill_and_resume(launcher, kills, text, folder):
    """Every step is saved and only one checkpoint is kept, so most kills land in a save."""

    def line(out):
        flags = {"data": text, "out": out, "steps": 40, "save_every": 1, "keep": 1, "val_split": 0.1}
        return launcher + command_line("pretrain", val_every=7, **flags, **SHAPE)

    run(line(folder / "unbroken"))
    expected, chance, interrupted_saves = result_in(folder / "unbroken"), random.Random(kills), 0
    for number in range(kills):
        out = folder / str(number)
        with started(line(out)) as process:
            steps = chance.randint(0, 40)
            while not has_steps(out, steps) and process.poll() is None:
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.01))
        interrupted_saves += len(list(out.glob("checkpoints/*"))) > 1
        run(line(out))
        assert result_in(out) == expected
        assert len(metrics_of(out, "val_loss")) == 7
        assert not list(out.glob("*.partial"))
        shutil.rmtree(out)
    return interrupted_saves


def test_kills_change_no_bit(text, tmp_path):
    kill_and_resume([], 6, text, tmp_path)


def test_updates_too_small_for_bf16_outlast_a_resume(text, tmp_path):
    flags = {"data": text, "steps": 4, "lr": 1e-5, "dtype": "bf16", **SHAPE}
    lathe("pretrain", out=tmp_path / "unbroken", **flags)
    lathe("pretrain", out=tmp_path / "resumed", stop_after=2, status=75, **flags)
    lathe("pretrain", out=tmp_path / "resumed", **flags)
    assert result_in(tmp_path / "resumed") == result_in(tmp_path / "unbroken")
    norm_weight = load_file(tmp_path / "resumed/model.safetensors")["transformer.ln_f.weight"]
    assert 0 < abs(norm_weight - 1).max() < 1e-4  # the bf16 values next to 1 are 0.004 and 0.008 away


def test_a_kill_at_each_stage_of_a_save_leaves_a_checkpoint(text, tmp_path):
    flags = {"data": text, "steps": 3, "save_every": 1, "keep": 1, **SHAPE}
    lathe("pretrain", out=tmp_path / "unbroken", **flags)
    lathe("pretrain", out=tmp_path / "both", stop_after=2, status=75, **flags | {"keep": 2})
    old, new, shard = "step-00000001/", "step-00000002/", "shard-00000-of-00001.safetensors"
    manifest = "checkpoint.json"
    # The files that are absent, those that are half written, and the step to go on from.
    for stage, (absent, begun, step) in enumerate(
        [
            ([new + manifest, new + shard], [], 1),
            ([new + manifest], [new + shard], 1),
            ([new + manifest], [], 1),
            ([], [new + manifest], 1),
            ([], [], 2),
            ([old + manifest], [], 2),
            ([old + manifest, old + shard], [], 2),
        ]
    ):
        out = shutil.copytree(tmp_path / "both", tmp_path / str(stage))
        for name in begun:
            whole = (out / "checkpoints" / name).read_bytes()
            (out / f"checkpoints/{name}.1-0.partial").write_bytes(whole[: len(whole) // 2])
        for name in absent + begun:
            (out / "checkpoints" / name).unlink()
        assert f"resuming after step {step}" in lathe("pretrain", out=out, **flags).stderr
        assert result_in(out) == result_in(tmp_path / "unbroken")
        assert [folder.name for folder in out.glob("checkpoints/*")] == ["step-00000003"]


@pytest.mark.long
@pytest.mark.parametrize("ranks, kills", [(1, 100), pytest.param(3, 20, marks=pytest.mark.needs("mpirun"))])
def test_many_kills_change_no_bit(ranks, kills, text, tmp_path):
    interrupted_saves = kill_and_resume(mpirun(ranks), kills, text, tmp_path)
    print(f"{interrupted_saves} of {kills} kills fell inside a save")
    assert interrupted_saves > 0


def test_a_failed_write_leaves_the_last_checkpoint_whole(text, tmp_path):
    flags = {"data": text, "steps": 9, "save_every": 3, "keep": 1, **SHAPE}
    lathe("pretrain", out=tmp_path / "unbroken", **flags)
    out = tmp_path / "out"
    lathe("pretrain", out=out, stop_after=3, status=75, **flags)

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    failed = run(command_line("pretrain", out=out, **flags), status=1, preexec_fn=limit_file_size)
    assert "Earlier checkpoints are whole" in failed.stderr
    assert [step.name for step in out.glob("checkpoints/*")] == ["step-00000003"]
    assert "resuming after step 3" in lathe("pretrain", out=out, **flags).stderr
    assert result_in(out) == result_in(tmp_path / "unbroken")


@pytest.mark.needs("mount")
def test_a_full_disk_leaves_the_last_checkpoint_whole(text, tmp_path):
    flags = {"data": text, "steps": 9, "save_every": 3, "keep": 1, **SHAPE}
    lathe("pretrain", out=tmp_path / "unbroken", **flags)
    disk = tmp_path / "disk"
    disk.mkdir()
    # Room for one checkpoint and a half.
    run(["mount", "-t", "tmpfs", "-o", "size=2200k", "tmpfs", str(disk)])
    try:
        assert "No space left" in lathe("pretrain", out=disk, status=1, **flags).stderr
        run(["mount", "-o", "remount,size=20m", str(disk)])
        assert "resuming after step 3" in lathe("pretrain", out=disk, **flags).stderr
        assert result_in(disk) == result_in(tmp_path / "unbroken")
    finally:
        run(["umount", str(disk)])


@pytest.mark.parametrize("method", ["lora", "full"])
def test_finetune_resumes(method, text, tmp_path):
    lathe("pretrain", data=text, out=tmp_path / "base", steps=2, **SHAPE)
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "a" * i, "completion": "b" * (9 - i)} for i in range(1, 8)]
    )
    flags = {"model": tmp_path / "base", "data": rows, "method": method, "batch": 3, "epochs": 3}
    lathe("finetune", out=tmp_path / "unbroken", **flags)
    out = tmp_path / "out"
    assert "Stopped after 4 steps" in lathe("finetune", out=out, stop_after=4, status=75, **flags).stdout
    rows.write_text(rows.read_text().replace("bbbbbbbb", "bbbbbbbc"))
    assert "the training data is not the same" in refusal("finetune", out=out, **flags)
    rows.write_text(rows.read_text().replace("c", "b").replace("bompletion", "completion"))
    lathe("finetune", out=out, **flags)
    assert result_in(out) == result_in(tmp_path / "unbroken")


def test_a_signal_stops_a_run_that_then_resumes(text, tmp_path):
    flags = {"data": text, "steps": 400, **SHAPE}
    with started(command_line("pretrain", out=tmp_path / "out", **flags)) as process:
        wait_until(lambda: has_steps(tmp_path / "out"), process)
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(60) == 75
    lathe("pretrain", out=tmp_path / "out", **flags)
    lathe("pretrain", out=tmp_path / "unbroken", **flags)
    assert result_in(tmp_path / "out") == result_in(tmp_path / "unbroken")


def test_the_log_gives_speed_skipped_steps_and_time_left(text, tmp_path):
    log = lathe("pretrain", data=text, out=tmp_path, steps=6, log_every=2, **SHAPE).stderr
    lines = [line for line in log.splitlines() if line.startswith("train:")]
    assert [line.split()[2] for line in lines] == ["2/6", "4/6", "6/6"]
    assert all(word in lines[0] for word in ["loss", "norm", "tokens/s", "TFLOP/s", "skipped 0", "left"])
    assert (tmp_path / "loss.svg").exists()


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    """The fixture was saved by two ranks after step 3. `losses.json` holds what that run went on to."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    shape = {"layers": 1, "hidden": 4, "heads": 1, "ffn": 8, "seq": 8, "batch": 4, "lr": 0.05, "steps": 6}
    lathe("pretrain", data=tmp_path / "text.txt", out=tmp_path, **shape)
    losses = [row["loss"] for row in metrics_of(tmp_path)]
    assert losses == pytest.approx(json.loads((FIXTURE / "losses.json").read_text()), abs=1e-5)


def test_a_finetuning_checkpoint_of_the_first_release_resumes(tmp_path):
    """That release stopped this LoRA run on chats after step 3. `losses.json` holds what it went on to."""
    shutil.copytree(FIXTURE.with_name("finetune_v1"), tmp_path, dirs_exist_ok=True)
    out, flags = tmp_path / "out", {"model": tmp_path / "model", "data": tmp_path / "chats.jsonl"}
    flags |= {"val_split": 0.25, "val_every": 2, "batch": 2, "steps": 6, "lr": 0.05}
    assert (
        "resuming after step 3" in lathe("finetune", out=out, lora_rank=2, lora_dropout=0.1, **flags).stderr
    )
    for key, expected in json.loads((tmp_path / "losses.json").read_text()).items():
        found = [row[key] for row in metrics_of(out, key) if row["step"] > 3]
        assert found == pytest.approx(expected, abs=1e-5)


def test_a_checkpoint_of_a_later_version_is_refused_and_kept(text, tmp_path):
    lathe("pretrain", data=text, out=tmp_path, steps=4, stop_after=2, status=75, **SHAPE)
    manifest = tmp_path / "checkpoints/step-00000002/checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    assert "Upgrade Lathe" in refusal("pretrain", data=text, out=tmp_path, steps=4, **SHAPE)
    assert manifest.exists()


def test_explain_gives_costs_for_8_to_1024_ranks():
    plan = rows_of(lathe("explain", shape="gpt-1.5b", batch=1, recompute="none", json=True).stdout)[0]
    assert plan["parameters"] == 1_440_328_704
    costs = {(cost["ranks"], cost["zero"]): cost for cost in plan["ranks"]}
    assert sorted({ranks for ranks, _ in costs}) == [8, 16, 32, 64, 128, 256, 512, 1024]
    f32 = 4 * plan["parameters"]
    assert costs[8, 0]["memory"]["optimizer"] == 2 * f32
    assert costs[8, 1]["memory"]["optimizer"] == pytest.approx(2 * f32 / 8, rel=0.01)
    # A sum and a gather, and at stage 3 another gather for the backward pass.
    for stage, passes in enumerate([2, 2, 2, 3]):
        assert costs[8, stage]["traffic"] == pytest.approx(passes * f32 * 7 / 8, rel=0.03)
    assert "1,024" in lathe("explain", shape="gpt-1.5b").stdout


def test_only_our_own_files_are_ever_removed(text, tmp_path):
    theirs = tmp_path / "checkpoints/step-00001000/other_tool.pth"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("weights")
    flags = {"data": text, "out": tmp_path, "steps": 4, "save_every": 1, "keep": 1, **SHAPE}
    lathe("pretrain", **flags)
    lathe("pretrain", overwrite=True, resume_from=tmp_path, **flags)
    assert theirs.exists()
    assert (tmp_path / "checkpoints/step-00000004/checkpoint.json").exists()


def test_a_finished_run_can_be_lengthened(text, tmp_path):
    flags = {
        "data": text,
        "out": tmp_path,
        "save_every": 2,
        "overwrite": True,
        "allow_changes": True,
        **SHAPE,
    }
    lathe("pretrain", steps=4, **flags)
    assert "resuming after step 4" in lathe("pretrain", steps=6, **flags).stderr
    assert [row["step"] for row in metrics_of(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_training_in_place_resumes(text, tmp_path):
    model = tmp_path / "model"
    lathe("pretrain", data=text, out=model, steps=2, **SHAPE)
    flags = {"model": model, "data": text, "seq": 31, "steps": 6}
    lathe("pretrain", out=tmp_path / "unbroken", **flags)
    for status in (75, 0):
        lathe("pretrain", out=model, overwrite=True, stop_after=3, status=status, **flags)
    assert result_in(model) == result_in(tmp_path / "unbroken")


def test_other_lora_targets_of_the_same_size_are_another_run(text, tmp_path):
    lathe("pretrain", data=text, out=tmp_path / "base", steps=1, **SHAPE | {"arch": "llama"})
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}])
    flags = {"model": tmp_path / "base", "data": rows, "out": tmp_path / "out", "steps": 4}
    lathe("finetune", lora_targets="q_proj,k_proj", stop_after=2, status=75, **flags)
    assert "--lora-targets" in refusal("finetune", lora_targets="q_proj,v_proj", **flags)


def test_the_loss_scale_resumes(text, tmp_path):
    flags = {
        "data": text,
        "steps": 6,
        "dtype": "fp16",
        "initial_loss_scale": 1,
        "loss_scale_window": 4,
        **SHAPE,
    }
    for status in (75, 0):
        lathe("pretrain", out=tmp_path, stop_after=3, status=status, **flags)
    assert [row["loss_scale"] for row in metrics_of(tmp_path)] == [1, 1, 1, 1, 2, 2]
