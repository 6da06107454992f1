"""What goes wrong around a run costs little of it, and is put into words."""

import os
import resource
import shutil
import signal

import pytest
from launching import has_steps, mpirun, run, started, wait_until
from program import command_line, lathe, metrics_of, refusal, write_rows


def steps_saved(out):
    return sorted(int(file.parent.name[5:]) for file in out.glob("checkpoints/*/checkpoint.json"))


@pytest.mark.parametrize(
    "steps, minutes, saved", [(25, None, [10, 20, 25]), (9, None, []), (25, 0, []), (9, 3.5, [4, 8, 9])]
)
def test_checkpoints_follow_the_clock(steps, minutes, saved, small_run, with_faults, tmp_path):
    flags = small_run | {"out": tmp_path, "steps": steps, "save_minutes": minutes, "keep": 9}
    assert with_faults({"ROW_SECONDS": 61}, "pretrain", **flags).returncode == 0
    assert steps_saved(tmp_path) == saved
    assert (tmp_path / "checkpoints").exists() == bool(saved)


@pytest.mark.needs("mpirun")
def test_ranks_agree_on_when_to_save(small_run, tmp_path):
    run(mpirun(3) + command_line("pretrain", out=tmp_path, steps=60, save_minutes=1e-4, keep=99, **small_run))
    assert len(steps_saved(tmp_path)) > 1
    assert len(list(tmp_path.glob("checkpoints/*/shard-*"))) == 3 * len(steps_saved(tmp_path))


def test_a_run_keeps_its_date(small_tuning, with_faults, tmp_path):
    model = shutil.copytree(small_tuning["model"], tmp_path / "model")
    template = "{{ strftime_now('%d') }}{% for m in messages %}|{{ m.content }}{% endfor %}"
    (model / "chat_template.jinja").write_text(template + "{% if add_generation_prompt %}|{% endif %}")
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": chat}])
    flags, day = {"model": model, "data": data, "steps": 4, "overwrite": True}, {"CLOCK_SHIFT": 86400}
    lathe("finetune", out=tmp_path / "today", **flags)
    assert with_faults(day, "finetune", out=tmp_path / "tomorrow", **flags).returncode == 0
    lathe("finetune", out=tmp_path / "both", stop_after=2, status=75, **flags)
    assert "resuming after step 2" in with_faults(day, "finetune", out=tmp_path / "both", **flags).stderr
    today, tomorrow, both = (
        (tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ["today", "tomorrow", "both"]
    )
    assert both == today != tomorrow


def test_overwrite_sets_an_unfinished_run_aside(small_tuning, tmp_path):
    out, flags = tmp_path / "out", small_tuning | {"steps": 4, "val_split": 0.3}
    lathe("finetune", out=out, stop_after=2, status=75, **flags)
    longer = tmp_path / "longer.jsonl"
    longer.write_text(flags["data"].read_text() + '{"prompt": "c", "completion": "d"}\n')
    log = lathe("finetune", out=out, overwrite=True, **flags | {"data": longer}).stderr
    aside = out / "set-aside-1"
    assert f"--resume-from {aside}" in log
    assert (steps_saved(out), steps_saved(aside), len(metrics_of(aside))) == ([], [2], 2)
    assert (aside / "best/adapter_model.safetensors").exists()
    assert (
        "resuming after step 2" in lathe("finetune", out=tmp_path / "on", resume_from=aside, **flags).stderr
    )


@pytest.mark.parametrize("dry_run", [None, True])
def test_a_resume_that_cannot_work_is_refused(dry_run, small_tuning, tmp_path):
    lathe("finetune", out=tmp_path / "done", epochs=2, save_every=9, **small_tuning)
    shorter = write_rows(tmp_path / "shorter.jsonl", [{"prompt": "a", "completion": "b"}])
    flags = small_tuning | {"data": shorter, "out": tmp_path / "out", "dry_run": dry_run}
    message = refusal("finetune", resume_from=tmp_path / "done", allow_changes=True, **flags)
    assert "nothing would be trained" in message
    assert "--adapter" in message
    assert "data is not the same" in refusal("finetune", resume_from=tmp_path / "done", **flags)
    assert "holds no checkpoint" in refusal("finetune", resume_from=tmp_path, **flags)
    assert not (tmp_path / "out").exists()


def test_logs_that_cannot_be_written_do_not_end_a_run(small_run, tmp_path):
    (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
    (tmp_path / "loss.svg").mkdir()
    (tmp_path / "file").touch()
    done = lathe("pretrain", out=tmp_path, steps=5, tensorboard_dir=tmp_path / "file/board", **small_run)
    assert done.stderr.count("metrics.jsonl: cannot write") == 1
    assert (tmp_path / "model.safetensors").exists()


def test_a_log_catches_up(small_run, with_faults, tmp_path):
    faults = {"FAULT_ROOT": tmp_path / "metrics.jsonl", "FAULT_AT": 2, "FAULT_KIND": "once"}
    assert "catches up" in with_faults(faults, "pretrain", out=tmp_path, steps=4, **small_run).stderr
    assert [row["step"] for row in metrics_of(tmp_path)] == [1, 2, 3, 4]


def test_a_failed_checkpoint_is_tried_again(small_run, with_faults, tmp_path):
    faults = {"FAULT_ROOT": tmp_path / "checkpoints", "FAULT_AT": 4, "FAULT_KIND": "once", "ROW_SECONDS": 61}
    done = with_faults(faults, "pretrain", out=tmp_path, steps=15, **small_run)
    assert (done.returncode, steps_saved(tmp_path)) == (0, [11, 15])
    assert "will try again" in done.stderr


@pytest.mark.needs("mount")
def test_room_is_checked_before_the_first_step(small_run, tmp_path):
    run(["mount", "-t", "tmpfs", "-o", "size=128k", "tmpfs", str(tmp_path)])
    try:
        flags = small_run | {"out": tmp_path, "steps": 2}
        assert "free, and the run needs" in lathe("pretrain", status=1, **flags | {"hidden": 128}).stderr
        assert "free, and the run needs" in lathe("pretrain", status=1, save_every=1, **flags).stderr
        assert not list(tmp_path.iterdir())
        assert "lower --keep" in lathe("pretrain", **flags).stderr
    finally:
        run(["umount", str(tmp_path)])


@pytest.fixture
def endless(small_run, tmp_path):
    return small_run | {"out": tmp_path / "out", "steps": 10**7}


def stop_with(mishap, flags, status):
    """The log of a run that `mishap(process)` befalls."""
    with started(command_line("pretrain", **flags)) as process:
        wait_until(lambda: has_steps(flags["out"], 2), process)
        mishap(process)
        log = process.communicate(timeout=60)[1]
        assert process.returncode == status, log
    return log


def test_a_run_whose_folder_is_renamed_still_saves(endless, tmp_path):
    stop_with(lambda process: (endless["out"].rename(tmp_path / "moved"), process.terminate()), endless, 75)
    assert steps_saved(endless["out"])
    assert (endless["out"] / "model.safetensors").exists()


@pytest.mark.parametrize("number", [signal.SIGXCPU, signal.SIGUSR2])
def test_a_schedulers_warning_saves_a_checkpoint(number, endless):
    stop_with(lambda process: process.send_signal(number), endless, 75)
    assert steps_saved(endless["out"]) == [metrics_of(endless["out"])[-1]["step"]]


def test_a_limit_on_file_size_is_put_into_words(endless, small_tuning, tmp_path):
    def limit(pid=0):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (10_000, 10_000))

    assert "ulimit -f" in run(command_line("pretrain", **endless), status=1, preexec_fn=limit).stderr
    export = command_line("export", model=small_tuning["model"], out=tmp_path / "copy")
    assert "File too large" in run(export, status=1, preexec_fn=limit).stderr
    assert not list((tmp_path / "copy").iterdir())


@pytest.mark.parametrize("ending, size", [(".bin", 0), (".bin", 5000), (".idx", 0)])
def test_a_corpus_that_is_cut_short_ends_the_run_with_a_checkpoint(ending, size, endless, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": f"Turn {i} of the handle."} for i in range(900)])
    run(
        [
            *command_line(
                "corpus", "build", input=rows, tokenizer="bytes", out=tmp_path / "c", device=None, dtype=None
            )
        ]
    )
    file, flags = (tmp_path / "c").with_suffix(ending), endless | {"data": tmp_path / "c", "warmup": 5}
    whole = file.read_bytes()
    assert f"{file}: was cut short" in stop_with(lambda _: os.truncate(file, size), flags, 1)
    file.write_bytes(whole)
    (step,) = steps_saved(flags["out"])
    for out in [flags["out"], tmp_path / "unbroken"]:
        lathe("pretrain", stop_after=step + 2, status=75, **flags | {"out": out})
    assert (flags["out"] / "model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()


def test_threads_that_cannot_start_are_put_into_words(endless):
    def ask_for_huge_stacks():
        resource.setrlimit(resource.RLIMIT_STACK, (1 << 30, resource.RLIM_INFINITY))
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))

    line = command_line("pretrain", **endless | {"threads": 16})
    assert "Lower --threads" in run(line, status=1, preexec_fn=ask_for_huge_stacks).stderr


def test_torchrun_is_warned_of(small_run):
    line = command_line("pretrain", dry_run=True, **small_run)
    assert "mpirun -np 4" in run(line, env=os.environ | {"RANK": "1", "WORLD_SIZE": "4"}).stderr
    assert "mpirun" not in run(line, env=os.environ | {"RANK": "0", "WORLD_SIZE": "1"}).stderr
