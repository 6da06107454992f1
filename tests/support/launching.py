"""Starts the lathe program on several ranks of this machine."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path


def mpirun(ranks, *options):
    """The words that go before a command."""
    if ranks == 1:
        return []
    local = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader"
    return ["mpirun", *local.split(), "--mca", "oob_tcp_if_include", "lo", *options, "-np", str(ranks)]


def run(line, status=0, **how):
    done = subprocess.run(line, capture_output=True, text=True, timeout=300, stdin=subprocess.DEVNULL, **how)
    assert done.returncode == status, f"{' '.join(line)}\n{done.stderr}"
    return done


def in_session(session):
    """The live processes of a session. mpirun gives each rank a process group of its own."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, found = (folder / "stat").read_text().rpartition(")")[2].split()[:4]
            if int(found) == session and state != "Z":
                yield int(folder.name)


def rank_process(launcher, rank):
    wanted = f"OMPI_COMM_WORLD_RANK={rank}".encode()
    return next(
        pid
        for pid in in_session(launcher.pid)
        if wanted in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    )


@contextlib.contextmanager
def started(line):
    """Whatever is still running at the end is killed."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(line, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            while survivors := list(in_session(process.pid)):
                for pid in survivors:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)


def wait_until(condition, process):
    deadline = time.monotonic() + 60
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def has_steps(out, count=1):
    metrics = out / "metrics.jsonl"
    return metrics.exists() and metrics.read_text().count('"loss"') >= count
