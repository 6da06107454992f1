"""Keeps PyTorch alive between rounds, so that it imports, builds its model and warms up only once.

The resident process prints a line of JSON when it is warm, and then times a step for each line of input.
torch_bench.py does that with --resident. A shared peer.py has no such mode, so this file runs it and replaces
its `timed` with one that waits to be asked for each step: resident_peer.py PEER.PY WORKLOAD FLAGS...
"""

import importlib
import json
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lengths import read_lengths
from runner import Figures, Runner

# A step of each takes 4 GiB at most, and they all keep their memory.
LEAST_MEMORY_GIB = 16
DECODED_TOKENS = 128


def has_room() -> bool:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = float(limit.read_text().replace("max", "inf")) if limit.exists() else float("inf")
    return min(1024 * int(fields["MemAvailable"].split()[0]), allowed) >= LEAST_MEMORY_GIB * 2**30


class ResidentPeer:
    def __init__(self, runner: Runner, command: str, flags: str, steps: int) -> None:
        """Returns once it is warm. `steps` are all that will be asked for."""
        words = runner.torch_line(command, f"{flags} --steps {steps}")
        self.line = [
            sys.executable,
            *([*words, "--resident"] if runner.rival == "own" else [__file__, *words]),
        ]
        self.process = subprocess.Popen(
            self.line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=runner.environment()
        )
        self.answer()

    def answer(self) -> Figures:
        assert self.process.stdout
        if not (text := self.process.stdout.readline()):
            sys.exit(f"{' '.join(self.line)} ended with status {self.process.wait()}")
        return dict(json.loads(text))

    def turn(self, steps: int) -> Figures:
        answers = []
        for _ in range(steps):
            print(file=self.process.stdin, flush=True)
            answers.append(self.answer())
        return answers[-1] | {"tokens_per_s": statistics.median(one["tokens_per_s"] for one in answers)}

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def serve(script: Path, command: str, flags: list[str]) -> None:
    sys.path.insert(0, str(script.parent))
    sys.dont_write_bytecode, before = True, sys.dont_write_bytecode  # its folder is not ours
    peer: Any = importlib.import_module(script.stem)
    sys.dont_write_bytecode = before
    lengths = read_lengths(script.with_name("lengths.txt"))
    own_timed, steps_done = peer.timed, 0

    def value_of(flag: str) -> int:
        return int(flags[flags.index(flag) + 1])

    def tokens_of(step: int) -> int:
        batch = value_of("--batch")
        if command == "finetune":
            return sum(lengths[i % len(lengths)] for i in range(step * batch, (step + 1) * batch))
        return batch * (DECODED_TOKENS if command == "generate" else value_of("--seq"))

    def timed(work: Callable[[], object], repeats: int) -> list[float]:
        nonlocal steps_done
        seconds: list[float] = []
        for _ in range(repeats):
            seconds += own_timed(work, 1)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            figures = {"tokens_per_s": tokens_of(steps_done) / seconds[-1], "peak_gib": round(peak, 3)}
            print(json.dumps(figures | {"torch": peer.torch.__version__}), flush=True)
            steps_done += 1
            if not sys.stdin.readline():
                sys.exit()
        return seconds

    peer.timed = timed
    sys.argv = [str(script), command, *flags]
    peer.main()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
