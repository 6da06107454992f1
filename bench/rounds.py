"""Goes round by round over the workloads. In each, Lathe and its rivals take one turn back to back."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from llama_bench import LlamaBench
from resident_peer import ResidentPeer
from runner import Figures, Runner
from tables import note
from workloads import LATHE, LLAMA_CPP, LORA, TORCH, WORKLOADS, Workload

# Each program's figures in one round, and under LIMITS the machine's rates in that round.
Round = dict[str, Figures]
LIMITS = "limits"
GPU_STEPS = 3


@dataclass
class Contest:
    runner: Runner
    rounds: dict[str, int]  # of each workload that is wanted
    steps: int | None  # timed in a turn, in place of each workload's own number
    keeps_peers: bool
    llama_bench: LlamaBench | None
    folder: Path
    residents: dict[str, ResidentPeer] = field(default_factory=dict)

    def steps_of(self, workload: Workload) -> int:
        return self.steps or (workload.steps if self.runner.device == "cpu" else GPU_STEPS)

    def flags_of(self, workload: Workload) -> tuple[str, str]:
        return workload.flags(self.runner.device, self.runner.shape)

    def lengths(self, workload: Workload, number: int) -> Path | None:
        """A resident peer goes on to new examples in each round, and Lathe must get the same ones."""
        if workload.command != "finetune" or not self.runner.peers or not self.keeps_peers:
            return None
        words = (self.runner.peers / "lengths.txt").read_text().split()
        batch = int(self.flags_of(workload)[0].removeprefix("--batch"))
        first = number * self.steps_of(workload) * batch % len(words)
        file = self.folder / "lengths.txt"
        file.write_text(" ".join(words[first:] + words[:first]))
        return file

    def lathe_turn(self, workload: Workload, number: int) -> Figures:
        flags = f"{self.flags_of(workload)[0]} --steps {self.steps_of(workload)}"
        flags += f" --quantize {workload.quantize}" if workload.quantize else ""
        flags += f" --method {workload.method}" if workload.method else ""
        return self.runner.lathe_bench(workload.command, flags, self.lengths(workload, number))

    def torch_turn(self, name: str) -> Figures:
        workload = WORKLOADS[name]
        if name in self.residents:
            return self.residents[name].turn(self.steps_of(workload))
        flags = f"{' '.join(self.flags_of(workload))} --steps {self.steps_of(workload)}"
        return self.runner.torch_bench(workload.command, flags)

    def prepare(self, name: str, stack: contextlib.ExitStack) -> None:
        """Does what would otherwise come between two turns."""
        workload = WORKLOADS[name]
        if LLAMA_CPP in workload.rivals and self.llama_bench:
            self.llama_bench.gguf(workload.quantize)
        if TORCH in workload.rivals and self.runner.peers and self.keeps_peers and name != "machine":
            note(f"{name}: warming PyTorch up")
            flags, steps = " ".join(self.flags_of(workload)), self.rounds[name] * self.steps_of(workload)
            self.residents[name] = ResidentPeer(self.runner, workload.command, flags, steps)
            stack.callback(self.residents[name].close)

    def play_round(self, number: int) -> Iterator[tuple[str, Round]]:
        limits: Round = {}
        lora: Figures | None = None  # timed once, for all that need it
        for name, workload in WORKLOADS.items():
            if number >= self.rounds.get(name, 0):
                continue
            turns = {LATHE: (name == "finetune" and lora) or self.lathe_turn(workload, number)}
            if LORA in workload.rivals:
                turns[LORA] = lora = lora or self.lathe_turn(WORKLOADS["finetune"], number)
            if LLAMA_CPP in workload.rivals and self.llama_bench:
                turns[LLAMA_CPP] = self.llama_bench.turn(
                    workload.command, workload.quantize, self.steps_of(workload)
                )
            if TORCH in workload.rivals and self.runner.peers:
                turns[TORCH] = self.torch_turn(name)
            for who, figures in turns.items():
                note(f"{name} {number + 1}/{self.rounds[name]}, {who}: {json.dumps(figures)}")
            if name == "machine":
                limits = {LIMITS: turns.get(TORCH, turns[LATHE])}
            yield name, turns | limits

    def play(self) -> Iterator[tuple[str, Round]]:
        with contextlib.ExitStack() as stack:
            for name in self.rounds:
                self.prepare(name, stack)
            for number in range(max(self.rounds.values(), default=0)):
                yield from self.play_round(number)
