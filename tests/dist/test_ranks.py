"""Training under mpirun."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from launching import has_steps, mpirun, rank_process, run, started, wait_until
from megatron_launch import LLAMA_ARGS, NO_LLAMA, launch, write_corpus
from prerequisites import can_mount
from program import DEVICE, PROGRAM, command_line, lathe, metrics_of, write_rows

pytestmark = pytest.mark.needs("mpirun")

SHAPE = {"layers": 2, "hidden": 64, "heads": 2, "seq": 31, "batch": 6}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text("".join(f"Turn {i} of the handle.\n" for i in range(200)))
    return file


def losses_in(out):
    return [row[key] for key in ("loss", "val_loss") for row in metrics_of(out, key)]


def pretrain(ranks, text, out, status=0, **flags):
    flags = {"steps": 8, "val_split": 0.02} | SHAPE | flags
    return run(mpirun(ranks) + command_line("pretrain", data=text, out=out, **flags), status)


@pytest.fixture(scope="module")
def alone(text, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    pretrain(1, text, out)
    return out


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_give_the_losses_of_one(ranks, zero, text, alone, tmp_path):
    done = pretrain(ranks, text, tmp_path, zero=zero, max_tokens=31)
    assert losses_in(tmp_path) == pytest.approx(losses_in(alone), abs=1e-4)
    assert done.stdout.count("Trained") == done.stderr.count(f"ZeRO-{zero} on {ranks} ranks") == 1


def test_finetune_shards_a_frozen_base_and_resumes_on_other_ranks(alone, tmp_path):
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "a" * i, "completion": "b" * i} for i in range(1, 12)]
    )
    flags = {"model": alone, "data": rows, "batch": 5, "epochs": 2, "lr": 1e-2, "val_split": 0.25}
    lathe("finetune", out=tmp_path / "alone", **flags)
    run(mpirun(4) + command_line("finetune", out=tmp_path / "out", zero=3, stop_after=2, **flags), 75)
    run(mpirun(2) + command_line("finetune", out=tmp_path / "out", **flags))
    assert losses_in(tmp_path / "out") == pytest.approx(losses_in(tmp_path / "alone"), abs=1e-4)


def test_stage_3_on_4_ranks_takes_under_35_percent_of_the_memory(text, tmp_path):
    def peak(ranks, hidden):
        """The largest resident size of any process of the run."""
        report = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        report += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        shape = {"layers": 8, "hidden": hidden, "heads": 2, "seq": 4, "batch": 4, "steps": 2, "zero": 3}
        line = command_line("pretrain", data=text, out=tmp_path / f"{ranks}-{hidden}", **shape)
        return int(run([sys.executable, "-c", report, *mpirun(ranks), *line]).stdout.split()[-1])

    # The whole process counts, with MPI and the activations.
    share = peak(4, 512) / peak(1, 512)
    print(f"a rank takes {share:.1%}")
    assert share < 0.35


def test_a_forced_overflow_skips_the_step_on_every_rank_and_lowers_the_scale(text, tmp_path):
    for ranks in (1, 4):
        pretrain(ranks, text, tmp_path / str(ranks), dtype="fp16", initial_loss_scale=2**27, steps=16)
    rows = metrics_of(tmp_path / "4")
    skipped = rows[-1]["skipped_steps"]
    assert 0 < skipped < 15
    assert [row["grad_norm"] is None for row in rows[: skipped + 1]] == [True] * skipped + [False]
    assert [row["loss_scale"] for row in rows[: skipped + 1]] == [2 ** (27 - i) for i in range(skipped + 1)]
    # A rank that had gone its own way would show in the loss.
    assert losses_in(tmp_path / "4") == pytest.approx(losses_in(tmp_path / "1"), abs=5e-3)


def launch_cold(mode, folder):
    """Megatron's launch on 4 ranks, with the corpus on a read-only mount if one can be made."""
    data = folder / "data"
    data.mkdir(parents=True)
    words = launch(folder, write_corpus(data / "corpus"), mode, ranks=4, accumulation=2)
    line = [*mpirun(4), str(PROGRAM), "pretrain", "--device", DEVICE, *words]
    read_only = ["unshare", "--mount", "sh", "-c", f'mount --bind -o ro {data} {data} && exec "$@"', "sh"]
    assert (
        "recomputing each block, ZeRO-1 on 4 ranks" in run(read_only + line if can_mount() else line).stderr
    )
    assert sorted(file.name for file in data.iterdir()) == ["corpus.bin", "corpus.idx"]
    return [row["loss"] for row in metrics_of(folder / "run")]


@pytest.mark.parametrize("mode", [LLAMA_ARGS, NO_LLAMA], ids=["llama", "gpt"])
@pytest.mark.parametrize("times", [1, pytest.param(25, marks=pytest.mark.long)])
def test_megatrons_launch_works_the_first_time(mode, times, tmp_path):
    runs = [launch_cold(mode, tmp_path / str(number)) for number in range(times)]
    assert runs[0] == pytest.approx([5.8] * 4, abs=0.3)
    assert runs == [runs[0]] * times


def test_bad_input_is_reported_once(tmp_path):
    assert pretrain(3, tmp_path / "absent.txt", tmp_path, status=2).stderr.count("No such file") == 1


def test_ranks_with_different_commands_are_refused(text, tmp_path):
    first, second = (command_line("pretrain", data=text, out=tmp_path, seed=seed, **SHAPE) for seed in (1, 2))
    line = [*mpirun(2)[:-1], "1", *first, ":", "-np", "1", *second]
    assert "ranks 0 and 1 differ in --seed" in run(line, 2).stderr


@pytest.mark.parametrize("target", ["launcher", "rank 1", "validation"])
def test_sigterm_saves_on_all_ranks(target, text, tmp_path):
    flags = {"steps": 10**7, **SHAPE}
    if target == "validation":
        flags |= {"val_data": tmp_path / "long.txt", "max_tokens": 31}
        flags["val_data"].write_text(text.read_text() * 1000)
    out = tmp_path / "out"
    line = mpirun(2, "--mca", "odls_base_sigkill_timeout", "2") + command_line(
        "pretrain", data=text, out=out, **flags
    )
    with started(line) as launcher:

        def hears_signals():
            with open(f"/proc/{rank_process(launcher, 1)}/status") as status:
                caught = next(int(row.split()[1], 16) for row in status if row.startswith("SigCgt"))
            return caught >> (signal.SIGTERM - 1) & 1

        wait_until(lambda: has_steps(out, int(target != "validation")) and hears_signals(), launcher)
        os.kill(launcher.pid if target == "launcher" else rank_process(launcher, 1), signal.SIGTERM)
        output, _ = launcher.communicate(timeout=60)
    # A launcher that is told to end chooses its own status.
    assert launcher.returncode != 0 if target == "launcher" else launcher.returncode == 75
    steps = len(metrics_of(out))
    assert (out / f"checkpoints/step-{steps:08}/checkpoint.json").exists()
    assert target == "launcher" or f"Stopped after {steps} step" in output
    if target == "validation":
        assert not metrics_of(out, "val_loss")
        assert not (out / "model.safetensors").exists()


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL], ids=["hangs", "dies"])
def test_a_lost_rank_is_named(fate, text, tmp_path):
    line = command_line("pretrain", data=text, out=tmp_path, steps=10**7, rank_timeout=2, **SHAPE)
    with started(mpirun(3) + line) as launcher:
        wait_until(lambda: has_steps(tmp_path), launcher)
        os.kill(rank_process(launcher, 2), fate)
        output, errors = launcher.communicate(timeout=30)
    assert launcher.returncode not in (0, 75)
    assert "rank 2" in output + errors


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by one link."""
    names = [f"lathe{os.getpid()}{side}" for side in "ab"]
    try:
        for name in names:
            run(["ip", "netns", "add", name])
        run(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}".split())
        for number, name in enumerate(names, 1):
            for words in (f"address add 192.0.2.{number}/24 dev wire", "link set wire up", "link set lo up"):
                run(["ip", "-n", name, *words.split()])
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.needs("ip", "netns")
@pytest.mark.parametrize(
    "split",
    [
        {"zero": 3},
        *(
            pytest.param({axis: 2}, marks=pytest.mark.long)
            for axis in ("tensor_parallel", "pipeline_parallel")
        ),
    ],
    ids=["data", "tensor", "pipeline"],
)
def test_two_hosts_with_their_own_folders_train_and_resume(split, two_hosts, text, alone, tmp_path):
    # It stands in for ssh: the first word is the host.
    shell = tmp_path / "remote-shell"
    shell.write_text(
        f'#!/bin/sh\nshift\nexec ip netns exec {two_hosts[1]} unshare --uts sh -c "hostname second; $*"\n'
    )
    shell.chmod(0o755)
    settings = {"plm_rsh_agent": shell, "pml": "ob1", "btl": "self,tcp", "btl_tcp_if_include": "wire"}
    launcher = ["ip", "netns", "exec", two_hosts[0], "mpirun", "--allow-run-as-root", "--bind-to", "none"]
    for name, value in settings.items():
        launcher += ["--mca", name, str(value)]
    for number in (1, 2):
        (tmp_path / str(number)).mkdir()
        shutil.copy(text, tmp_path / str(number))
    flags = {"data": text.name, "out": "out", "steps": 8, "val_split": 0.02, "threads": 1, **split, **SHAPE}
    line = command_line("pretrain", stop_after=4, **flags)
    first, second = (
        ["-np", "1", "--host", f"192.0.2.{n}", "--wdir", str(tmp_path / str(n)), *line] for n in (1, 2)
    )
    for status in (75, 0):
        run([*launcher, *first, ":", *second], status)
    assert losses_in(tmp_path / "1/out") == pytest.approx(losses_in(alone), abs=1e-4)
    assert [shard.name for shard in tmp_path.glob("2/out/checkpoints/*8/shard*")] == [
        "shard-00001-of-00002.safetensors"
    ]
