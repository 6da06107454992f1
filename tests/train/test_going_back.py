"""--resume-from, and what is set aside so that nothing is lost."""

import json
import shutil

import pytest
from launching import mpirun, run
from program import command_line, lathe, metrics_of, refusal, write_rows


def best_in(out):
    return json.loads((out / "best/best.json").read_text())


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@pytest.fixture
def improving(small_tuning):
    """Each validation is the best so far."""
    checkpoints = {"save_every": 2, "keep": 9}
    return (
        small_tuning
        | checkpoints
        | {"val_data": small_tuning["data"], "val_every": 2, "steps": 8, "lr": 0.01}
    )


@pytest.mark.parametrize("overwrite", [None, True])
def test_a_users_files_never_go_in_silence(overwrite, improving, tmp_path):
    flags = improving | {"out": tmp_path, "overwrite": overwrite}
    lathe("finetune", stop_after=2, status=75, **flags)
    theirs = {"added_tokens.json": b"{}", "chat_template.jinja": b"mine"}
    for name, text in theirs.items():
        (tmp_path / name).write_bytes(text)
    (tmp_path / "best/tokenizer_config.json").write_text("{}")
    log = lathe("finetune", **flags).stderr
    assert all(name in log and not (tmp_path / name).exists() for name in theirs)
    assert [files_in(folder) for folder in tmp_path.glob("set-aside-*")] == ([] if overwrite else [theirs])
    assert files_in(tmp_path / "best/set-aside-1") == {"tokenizer_config.json": b"{}"}


def test_a_resumed_model_sets_only_an_edited_file_aside(small_run, tmp_path):
    flags = small_run | {"out": tmp_path, "steps": 4}
    lathe("pretrain", stop_after=2, status=75, **flags)
    (tmp_path / "generation_config.json").write_text("{}")
    lathe("pretrain", **flags)
    assert files_in(tmp_path / "set-aside-1") == {"generation_config.json": b"{}"}


def test_a_run_that_was_set_aside_resumes_as_advised(improving, tmp_path):
    out, aside = tmp_path / "out", tmp_path / "out/set-aside-1"
    lathe("finetune", out=tmp_path / "unbroken", **improving)
    lathe("finetune", out=out, stop_after=2, status=75, **improving)
    log = lathe("finetune", out=out, overwrite=True, **improving | {"lr": 0.02}).stderr
    assert f"pass --resume-from {aside}" in log
    flags = improving | {"out": out, "resume_from": aside, "allow_changes": True}
    assert f"after step 2 from {aside}" in lathe("finetune", stop_after=4, status=75, **flags).stderr
    assert "resuming after step 4" in lathe("finetune", **flags).stderr
    assert files_in(out / "best") == files_in(tmp_path / "unbroken/best")
    assert (out / "set-aside-2/checkpoints/step-00000008/checkpoint.json").exists()


def test_a_source_that_is_not_used_is_named(improving, tmp_path):
    source, flags = tmp_path / "source", improving | {"out": tmp_path / "out", "stop_after": 2}
    lathe("finetune", status=75, **flags | {"out": source})
    lathe("finetune", resume_from=source, status=75, **flags)
    assert "does not exist" in refusal("finetune", resume_from=tmp_path / "typo", **flags)
    shutil.rmtree(source)
    log = lathe("finetune", resume_from=source, status=75, **flags).stderr
    assert f"{source} is passed over" in log and "resuming after step 4" in log
    assert "choose another --out" in lathe("finetune", resume_from=improving["model"], **flags).stderr


@pytest.mark.parametrize(
    "keep, ranks", [(9, 1), (1, 1), pytest.param(9, 2, marks=pytest.mark.needs("mpirun"))]
)
def test_the_same_command_goes_back_only_once(keep, ranks, improving, tmp_path):
    lathe("finetune", out=tmp_path, **improving)
    first = best_in(tmp_path)["first"]
    flags = improving | {"resume_from": tmp_path / "checkpoints/step-00000002", "stop_after": 2, "keep": keep}
    line = mpirun(ranks) + command_line("finetune", out=tmp_path, **flags)
    for step, status in [(2, 75), (4, 75), (6, 0)]:
        assert f"resuming after step {step}" in run(line, status=status).stderr
        assert (best_in(tmp_path)["step"], best_in(tmp_path)["first"]) == (step + 2, first)
    assert [best_in(folder)["step"] for folder in tmp_path.glob("set-aside-*")] == [8]


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_best_step_of_an_abandoned_branch_is_set_aside(is_killed, improving, tmp_path):
    lathe("finetune", out=tmp_path, **improving)
    flags = improving | {"out": tmp_path, "steps": 4, "allow_changes": True}
    for step in [4, 6, 8] if is_killed else []:
        shutil.rmtree(tmp_path / f"checkpoints/step-{step:08}")
    source = None if is_killed else tmp_path / "checkpoints/step-00000002"
    assert "The best was step 4," in lathe("finetune", resume_from=source, **flags).stdout
    assert best_in(tmp_path / "set-aside-1")["step"] == 8


def test_another_out_takes_up_the_best_step_and_the_first_score(improving, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    lathe("finetune", out=source, stop_after=2, status=75, **improving)
    lathe("finetune", out=out, resume_from=source, allow_changes=True, **improving | {"lr": 30})
    assert files_in(out / "best") == files_in(source / "best")
    lathe("finetune", out=tmp_path / "better", resume_from=source, **improving)
    best = best_in(tmp_path / "better")
    assert (best["step"], best["first"]) == (8, best_in(source)["first"])


def test_the_best_step_of_a_diverged_run_is_named_and_kept(improving, tmp_path):
    flags = improving | {"out": tmp_path, "method": "full", "save_every": None, "steps": 20}
    log = lathe("finetune", status=1, **flags | {"lr": 1e9, "weight_decay": 1}).stderr
    assert f"{tmp_path / 'best'} holds step 0" in log
    best = files_in(tmp_path / "best")
    assert "set aside" in lathe("finetune", **flags).stderr
    assert files_in(tmp_path / "set-aside-1/best") == best


def test_a_metric_does_not_hide_a_loss_that_blows_up(small_tuning, tmp_path):
    """The base prefers the shortest label. Training makes it right on one row, and hopeless on the other."""
    model, labels = (
        shutil.copytree(small_tuning["model"], tmp_path / "model"),
        ["bb", "defghijklmnopqrstuvwxyz"],
    )
    rows = [{"prompt": "a", "completion": label} for label in labels]
    base = (model / "model.safetensors").read_bytes()
    flags = {
        "data": write_rows(tmp_path / "a.jsonl", rows[:1]),
        "val_data": write_rows(tmp_path / "b.jsonl", rows),
    }
    flags |= {"val_metric": "choice", "val_choices": ",".join([*labels, "c"]), "method": "full", "lr": 0.1}
    log = lathe("finetune", model=model, out=model, overwrite=True, steps=40, threads=1, **flags).stderr
    assert [row["val_choice"] for row in metrics_of(model, "val_choice")] == [0, 0.5]
    assert "ended worse" in log
    assert (model / "model.safetensors").read_bytes() == base
    assert best_in(model)["step"] == 0


@pytest.mark.parametrize(
    "metric, change",
    [
        ("exact", {"val_max_new_tokens": 2}),
        ("exact", {"val_stop": "b"}),
        ("choice", {"val_choices": ",".join("b" * size for size in range(1, 9))}),
    ],
)
def test_a_metric_with_other_options_chooses_the_best_step_anew(metric, change, improving, tmp_path):
    flags = improving | {"out": tmp_path, "val_metric": metric, "stop_after": 2}
    lathe("finetune", status=75, **flags)
    assert "not chosen by this" in lathe("finetune", status=75, **flags | change).stderr
    assert best_in(tmp_path)["first"]["step"] == 2
    assert "not chosen by this" not in lathe("finetune", status=75, **flags | change).stderr
