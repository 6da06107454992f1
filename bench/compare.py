"""Time Lathe and PyTorch in turn on the same workloads, and print a table.

Machines are noisy, so the two take turns, and only ratios within one run mean anything.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

Figures = dict[str, float]

TARGET_SHAPE = "llama-135m"
TARGET_SHAPE_WEIGHT_BYTES = 2 * 134_515_008  # in bf16
# Some processors lack the arithmetic for a ratio, so this share of their product rate also meets a target.
ENOUGH_OF_THE_LIMIT = 0.75
MOST_COMPILE_MS = 50
MOST_STEP_RATIO = 1.5


@dataclass(frozen=True)
class Workload:
    command: str
    # The flags for both programs and those for PyTorch alone, on a CPU and on a GPU
    cpu: tuple[str, str] = ("", "")
    cuda: tuple[str, str] = ("", "")
    # The rest holds for TARGET_SHAPE. Without arithmetic to count, reading the weights is the limit.
    gflop_per_token: float | None = None
    least_speed_ratio: float | None = None
    most_memory_ratio: float | None = None
    least_bandwidth_share: float | None = None


SAMPLE_ON_GPU = "--compile --no-cudnn-attention"
WORKLOADS = {
    "machine": Workload("machine"),
    "finetune": Workload(
        "finetune",
        cpu=("--batch 16", "--sort"),
        cuda=("--batch 64", "--micro-batch 16 --sort --no-cudnn-attention"),
        gflop_per_token=0.55,
        least_speed_ratio=2.5,
        most_memory_ratio=1 / 3,
    ),
    "generate": Workload(
        "generate",
        ("--batch 1", ""),
        ("--batch 1", SAMPLE_ON_GPU),
        least_speed_ratio=3.5,
        least_bandwidth_share=0.85,
    ),
    "generate-64": Workload(
        "generate", ("--batch 64", ""), ("--batch 64", SAMPLE_ON_GPU), 0.32, least_speed_ratio=3
    ),
    "prefill": Workload("prefill", ("--batch 1 --seq 512", ""), ("--batch 1 --seq 512", ""), 0.23),
    "pretrain": Workload(
        "pretrain",
        ("--batch 4 --seq 256", ""),
        ("--batch 16 --seq 2048", "--micro-batch 4 --compile"),
        0.83,
        least_speed_ratio=1.5,
    ),
}
# Its context is too short for the usual GPU flags.
GPT_124M_PRETRAIN_ON_GPU = ("--batch 64 --seq 1024", "--micro-batch 32 --compile")


@dataclass(frozen=True)
class Rounds:
    """One program's figures for one workload, a set for each round."""

    figures: list[Figures]

    def median(self, key: str) -> float:
        return statistics.median(one[key] for one in self.figures)

    def summary(self, key: str) -> str:
        """The median, and half the range as a share of it."""
        if not self.figures:
            return "-"
        values, median = [one[key] for one in self.figures], self.median(key)
        spread = f" ±{(max(values) - min(values)) / 2 / median:.0%}" if len(values) > 1 else ""
        return f"{median:,.{1 if median < 1000 else 0}f}{spread}"


class Runner:
    def __init__(self, args: argparse.Namespace) -> None:
        self.program: Path = args.lathe
        self.peers: Path | None = args.shared and args.shared / "peers"
        self.device: str = args.device
        self.shape: str = args.shape
        self.typed: list[str] = ["--dtype", args.dtype] if args.dtype else []
        self.steps: int = args.steps

    @staticmethod
    def run(line: list[str], environment: dict[str, str]) -> Figures:
        done = subprocess.run(line, capture_output=True, text=True, env=os.environ | environment, check=False)
        if done.returncode != 0:
            sys.exit(f"{' '.join(line)} ended with status {done.returncode}:\n{done.stderr[-4000:]}")
        for warning in (text for text in done.stderr.splitlines() if text.startswith("warning:")):
            note(warning)
        figures: Figures = json.loads(done.stdout.splitlines()[-1])
        return figures

    def lathe(self, *words: str) -> Figures:
        return self.run([str(self.program), *words, "--device", self.device, *self.typed], {})

    def lathe_bench(self, command: str, flags: str) -> Figures:
        lengths = (
            ["--lengths", str(self.peers / "lengths.txt")] if self.peers and command == "finetune" else []
        )
        return self.lathe("bench", command, "--shape", self.shape, *flags.split(), *lengths)

    def torch_bench(self, peers: Path, command: str, flags: str) -> Figures:
        line = [sys.executable, str(peers / "peer.py"), command, "--shape", self.shape, *flags.split()]
        # The script takes a GPU whenever it sees one.
        figures = self.run(line + self.typed, {"CUDA_VISIBLE_DEVICES": ""} if self.device == "cpu" else {})
        if str(figures["device"]) != self.device:
            sys.exit(
                f"PyTorch ran on {figures['device']}, not {self.device}. Install a build that supports it."
            )
        return figures

    def compare(self, name: str, rounds: int) -> tuple[Rounds, Rounds]:
        workload = WORKLOADS[name]
        flags, torch_flags = workload.cpu if self.device == "cpu" else workload.cuda
        if (name, self.shape, self.device) == ("pretrain", "gpt-124m", "cuda"):
            flags, torch_flags = GPT_124M_PRETRAIN_ON_GPU
        flags += f" --steps {self.steps}"
        ours, theirs = Rounds([]), Rounds([])
        for number in range(1, rounds + 1):
            ours.figures.append(self.lathe_bench(workload.command, flags))
            note(f"{name} {number}/{rounds}, Lathe: {json.dumps(ours.figures[-1])}")
            if self.peers:
                theirs.figures.append(
                    self.torch_bench(self.peers, workload.command, f"{flags} {torch_flags}")
                )
                note(f"{name} {number}/{rounds}, PyTorch: {json.dumps(theirs.figures[-1])}")
        return ours, theirs


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    print()
    for row in (heading, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def share_of_limit(workload: Workload, speed: float, limits: Rounds) -> float:
    if workload.gflop_per_token:
        return speed * workload.gflop_per_token / limits.median("matmul_gflops")
    return speed * TARGET_SHAPE_WEIGHT_BYTES / 1e9 / limits.median("read_gb_per_s")


def targets(workload: Workload, speed_ratio: float, memory_ratio: float, share: float) -> str:
    results = []
    if least := workload.least_speed_ratio:
        at_limit = speed_ratio < least and bool(workload.gflop_per_token) and share >= ENOUGH_OF_THE_LIMIT
        results.append(f"{least}x: {'met by share of limit' if at_limit else verdict(speed_ratio >= least)}")
    if (wanted := workload.least_bandwidth_share) and share:
        results.append(f"{wanted:.0%} of bandwidth: {verdict(share >= wanted)}")
    if most := workload.most_memory_ratio:
        results.append(f"{most:.2f} of the memory: {verdict(memory_ratio <= most)}")
    return "; ".join(results) or "-"


def workload_row(runner: Runner, name: str, ours: Rounds, theirs: Rounds, limits: Rounds) -> list[str]:
    workload, speed, peak = WORKLOADS[name], ours.median("tokens_per_s"), ours.median("peak_gib")
    ratio, memory, limit, target, share = "-", f"{peak:.2f}", "-", "-", 0.0
    if runner.shape == TARGET_SHAPE and limits.figures:
        share = share_of_limit(workload, speed, limits)
        limit = f"{share:.0%} of {'products' if workload.gflop_per_token else 'bandwidth'}"
    if theirs.figures:
        speed_ratio, memory_ratio = speed / theirs.median("tokens_per_s"), peak / theirs.median("peak_gib")
        ratio = f"{speed_ratio:.2f}x"
        memory += f" / {theirs.median('peak_gib'):.2f} = {memory_ratio:.2f}"
        if (runner.shape, runner.device) == (TARGET_SHAPE, "cpu"):
            target = targets(workload, speed_ratio, memory_ratio, share)
    return [name, ours.summary("tokens_per_s"), theirs.summary("tokens_per_s"), ratio, memory, limit, target]


def print_comparison(runner: Runner, results: dict[str, tuple[Rounds, Rounds]]) -> None:
    limits = Rounds([])
    if "machine" in results:
        ours, theirs = results["machine"]
        limits = theirs if theirs.figures else ours
        rates = {"products, GFLOP/s": "matmul_gflops", "bandwidth, GB/s": "read_gb_per_s"}
        rows = [[label, ours.summary(key), theirs.summary(key)] for label, key in rates.items()]
        print_table(["Machine", "Lathe", "PyTorch"], rows)
    rows = [workload_row(runner, name, *both, limits) for name, both in results.items() if name != "machine"]
    if rows:
        heading = [f"{runner.shape} on {runner.device}", "Lathe, tokens/s", "PyTorch", "Ratio", "Peak GiB"]
        print_table([*heading, "Share of limit", "Target"], rows)
        print("\nFigures are medians over the rounds, ± half their range.", flush=True)


def print_cliffs(runner: Runner) -> None:
    note("cliffs: compiling llama-7b, then 100 steps of 16 examples")
    compiles = Rounds([runner.lathe("explain", "--shape", "llama-7b", "--json") for _ in range(5)])
    steps = runner.lathe_bench("finetune", "--batch 16 --steps 100")
    checks = [
        ("compiling llama-7b, ms", compiles.median("compile_ms"), MOST_COMPILE_MS),
        ("first step / median, per token", steps["first_step_ratio"], MOST_STEP_RATIO),
        ("95th percentile / median, per token", steps["p95_ratio"], MOST_STEP_RATIO),
    ]
    rows = [[name, f"{value:.2f}", f"under {most}: {verdict(value < most)}"] for name, value, most in checks]
    print_table(["No cliff", "Lathe", "Target"], rows)


def main() -> None:
    everything = [*WORKLOADS, "cliffs"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lathe", type=Path, default=Path("build/lathe"), help="the program to time")
    parser.add_argument(
        "--shared", type=Path, help="the folder that holds peers/peer.py and peers/lengths.txt"
    )
    parser.add_argument("--workloads", nargs="+", choices=everything, default=everything)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each program (default: 3)")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a turn (default: 3)")
    parser.add_argument("--shape", default=TARGET_SHAPE, help=f"a preset (default: {TARGET_SHAPE})")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["f32", "bf16"], help="default: bf16 where it is native")
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    if not args.lathe.is_file():
        parser.error(f"{args.lathe} does not exist: run make")
    if not args.shared:
        note("Without a shared folder (make bench SHARED=DIR), PyTorch is skipped and Lathe runs alone.")
    elif not (args.shared / "peers/peer.py").is_file():
        parser.error(f"{args.shared} holds no peers/peer.py")
    args.lathe = args.lathe.resolve()

    runner = Runner(args)
    results = {name: runner.compare(name, args.rounds) for name in WORKLOADS if name in args.workloads}
    print_comparison(runner, results)
    if "cliffs" in args.workloads:
        print_cliffs(runner)


if __name__ == "__main__":
    main()
