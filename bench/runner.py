"""Runs `lathe` and the PyTorch rival, and reads the figures that they print."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from lengths import default_lengths, read_lengths
from tables import note

Figures = dict[str, float]
# Which script times PyTorch: the project's own, the peer.py of a shared folder, or none.
Rival = Literal["own", "shared", "none"]

OWN_RIVAL = Path(__file__).resolve().with_name("torch_bench.py")

AVX2 = {
    "LATHE_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def run(
    *words: object, environment: dict[str, str] | None = None, shows_warnings: bool = True
) -> subprocess.CompletedProcess[str]:
    line = [str(word) for word in words]
    done = subprocess.run(
        line, capture_output=True, text=True, errors="replace", env=environment, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(line)} ended with status {done.returncode}:\n{done.stderr[-4000:]}")
    for warning in (
        text for text in done.stderr.splitlines() if shows_warnings and text.startswith("warning:")
    ):
        note(warning)
    return done


def time_output(line: list[str], environment: dict[str, str] | None = None) -> tuple[str, Figures]:
    """What a program prints, the seconds until it starts to, and its peak memory."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        started = time.perf_counter()
        with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=errors, env=environment) as process:
            assert process.stdout
            text = process.stdout.read(1)
            seconds = time.perf_counter() - started
            text += process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            errors.seek(0)
            sys.exit(
                f"{line[0]} ended with status {os.waitstatus_to_exitcode(status)}:\n{errors.read()[-4000:]}"
            )
    return text.decode(errors="replace").strip(), {"seconds": seconds, "peak_gib": usage.ru_maxrss / 2**20}


@dataclass(frozen=True)
class Runner:
    program: Path
    peers: Path | None  # a shared folder's peers/, which may hold lengths.txt and peer.py
    device: str
    shape: str
    dtype: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    rival: Rival = "shared"

    @property
    def has_pytorch(self) -> bool:
        return self.rival == "own" or (self.rival == "shared" and self.peers is not None)

    def lengths_file(self) -> Path | None:
        return file if self.peers and (file := self.peers / "lengths.txt").is_file() else None

    def lengths(self) -> list[int]:
        """Those of the examples that both programs fine-tune on."""
        try:
            return read_lengths(file) if (file := self.lengths_file()) else default_lengths()
        except ValueError as error:
            sys.exit(str(error))

    def held_to_avx2(self) -> "Runner":
        return replace(self, dtype="f32", variables=AVX2)

    def environment(self) -> dict[str, str]:
        # Without its bytecode, as users have it, transformers would take far longer to import.
        variables = os.environ | self.variables | {"PYTHONDONTWRITEBYTECODE": ""}
        # A shared peer.py takes a GPU whenever it sees one.
        return variables | ({"CUDA_VISIBLE_DEVICES": ""} if self.device == "cpu" else {})

    def typed(self) -> list[str]:
        return ["--dtype", self.dtype] if self.dtype else []

    def lathe_line(self, *words: object) -> list[str]:
        return [str(word) for word in (self.program, *words, "--device", self.device, *self.typed())]

    def torch_line(self, command: str, flags: str) -> list[str]:
        """The script and its arguments."""
        words = [command, "--shape", self.shape, *flags.split(), *self.typed()]
        if self.rival == "own":
            lengths = ["--lengths", str(file)] if (file := self.lengths_file()) else []
            return [str(OWN_RIVAL), *words, "--device", self.device, *lengths]
        assert self.peers
        return [str(self.peers / "peer.py"), *words]

    def figures_of(self, line: list[str]) -> dict[str, Any]:
        return dict(json.loads(run(*line, environment=self.environment()).stdout.splitlines()[-1]))

    def lathe(self, *words: object) -> dict[str, Any]:
        return self.figures_of(self.lathe_line(*words))

    def lathe_bench(self, command: str, flags: str, lengths: list[int] | None = None) -> Figures:
        words = ["bench", command, "--shape", self.shape, *flags.split()]
        if command != "finetune":
            return self.lathe(*words)
        with tempfile.NamedTemporaryFile("w", prefix="lengths-", suffix=".txt") as file:
            print(*(lengths or self.lengths()), file=file, flush=True)
            return self.lathe(*words, "--lengths", file.name)

    def torch_bench(self, command: str, flags: str) -> Figures:
        figures = self.figures_of([sys.executable, *self.torch_line(command, flags)])
        if figures["device"] != self.device:
            sys.exit(
                f"PyTorch ran on {figures['device']}, not {self.device}. Install a build that supports it."
            )
        return figures
