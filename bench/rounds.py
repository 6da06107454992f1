"""Goes round by round over the workloads. In each, Lathe and its rivals take one turn back to back."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from lengths import starting_at
from llama_bench import LlamaBench
from resident_peer import ResidentPeer
from runner import Figures, Runner
from tables import note
from workloads import LATHE, LLAMA_CPP, LORA, MACHINE_RATES, TORCH, WORKLOADS, Workload

# Each program's figures in one round, and under LIMITS the machine's rates in that round.
Round = dict[str, Figures]
LIMITS = "limits"


def lathe_turn(runner: Runner, workload: Workload, steps: int, number: int) -> Figures:
    """Fine-tuning goes on to new examples with each round's `number`, as a resident PyTorch does."""
    common = workload.flags(runner.device, runner.shape)[0]
    flags = f"{common} --steps {steps}"
    flags += f" --quantize {workload.quantize}" if workload.quantize else ""
    flags += f" --method {workload.method}" if workload.method else ""
    if workload.command != "finetune":
        return runner.lathe_bench(workload.command, flags)
    batch = int(common.removeprefix("--batch"))
    return runner.lathe_bench("finetune", flags, starting_at(runner.lengths(), number * steps * batch))


def limits_of(turns: Round) -> Figures:
    """The machine can do at least what the faster program did."""
    return {key: max(figures[key] for figures in turns.values()) for key in MACHINE_RATES.values()}


@dataclass
class Contest:
    runner: Runner
    rounds: dict[str, int]  # of each workload that is wanted
    steps: int | None  # timed in a turn, in place of each workload's own number
    keeps_peers: bool
    llama_bench: LlamaBench | None
    residents: dict[str, ResidentPeer] = field(default_factory=dict)

    def steps_of(self, workload: Workload) -> int:
        return self.steps or workload.steps_on(self.runner.device)

    def flags_of(self, workload: Workload) -> tuple[str, str]:
        return workload.flags(self.runner.device, self.runner.shape)

    def lathe_turn(self, workload: Workload, number: int) -> Figures:
        # A PyTorch that starts anew for each turn takes the first examples every time.
        return lathe_turn(self.runner, workload, self.steps_of(workload), number if self.keeps_peers else 0)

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
        if TORCH in workload.rivals and self.runner.has_pytorch and self.keeps_peers and name != "machine":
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
            if TORCH in workload.rivals and self.runner.has_pytorch:
                turns[TORCH] = self.torch_turn(name)
            for who, figures in turns.items():
                note(f"{name} {number + 1}/{self.rounds[name]}, {who}: {json.dumps(figures)}")
            if name == "machine":
                limits = {LIMITS: limits_of(turns)}
            yield name, turns | limits

    def play(self) -> Iterator[tuple[str, Round]]:
        with contextlib.ExitStack() as stack:
            for name in self.rounds:
                self.prepare(name, stack)
            for number in range(max(self.rounds.values(), default=0)):
                yield from self.play_round(number)
