"""Checks that compiling is quick, and that no step of a long run is much slower than the others."""

from collections.abc import Iterator
from statistics import median

from report import values
from rounds import Round
from runner import Runner
from tables import note, print_table, verdict
from workloads import LATHE

CHECKS = {
    "compile_ms": ("compiling llama-7b, ms", 50),
    "first_step_ratio": ("first step / median, per token", 1.5),
    "p95_ratio": ("95th percentile / median, per token", 1.5),
}


def measure(runner: Runner, rounds: int) -> Iterator[Round]:
    for number in range(1, rounds + 1):
        note(f"cliffs {number}/{rounds}: compiling llama-7b, then 100 steps of 16 examples")
        compiling = median(
            runner.lathe("explain", "--shape", "llama-7b", "--json")["compile_ms"] for _ in range(5)
        )
        yield {LATHE: runner.lathe_bench("finetune", "--batch 16 --steps 100") | {"compile_ms": compiling}}


def print_results(rounds: list[Round]) -> None:
    rows = []
    for key, (title, most) in CHECKS.items():
        value = median(values(rounds, LATHE, key))
        rows.append([title, f"{value:.2f}", f"under {most}: {verdict(value < most)}"])
    print_table(["No cliff", LATHE, "Target"], rows)
