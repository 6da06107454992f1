"""Time torch.nn.LSTM, lathe.torch.LSTM and `lathe bench lstm` in turn in f32, and print a table.

With --compile, time an exported and then compiled model against eager PyTorch instead.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from tables import print_table
from workloads import ENOUGH_OF_THE_LIMIT

# (batch, steps, width), and the least speed ratios forward and with backward.
TARGETS = {
    "cpu": {(32, 128, 64): (2.0, 2.0), (64, 256, 512): (1.5, 1.5)},
    "cuda": {(32, 128, 64): (1.5, 3.0), (64, 256, 512): (1.0, 1.0), (32, 256, 1024): (1.0, 1.0)},
}
PASSES = {"forward_ms": 1, "forward_backward_ms": 3}  # and their arithmetic, in forward passes
ROUND_SECONDS = 0.6
TURN_MS = 50  # long enough to reach the steady state of a loop, and short beside a machine's changes of pace


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def medians(works: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Each work's time in milliseconds. They take turns for so many seconds."""
    times: list[list[float]] = [[] for _ in works]
    end = time.perf_counter() + seconds
    while not times[0] or time.perf_counter() < end:
        for work, own in zip(works, times, strict=True):
            turn = [timed(work)]
            while sum(turn) < TURN_MS:
                turn.append(timed(work))
            own += turn
    return [statistics.median(own) for own in times]


def run_command(args: argparse.Namespace, shape: tuple[int, int, int], repeats: int) -> dict[str, float]:
    flags = "--batch {} --seq {} --hidden {} --dtype f32".format(*shape)
    flags += f" --steps {repeats} --device {args.device} --threads {torch.get_num_threads()}"
    line = [str(args.lathe), "bench", "lstm", *flags.split()]
    figures: dict[str, float] = json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)
    return figures


def compare_layers(
    args: argparse.Namespace, kinds: list[Any], shape: tuple[int, int, int]
) -> list[list[str]]:
    batch, steps, width = shape
    theirs, ours = (kind(width, width, batch_first=True, device=args.device) for kind in kinds)
    x = torch.randn(shape, device=args.device, requires_grad=True)
    upstream, square = torch.randn_like(x), torch.randn(2048, 2048, device=args.device)
    training = [lambda: theirs(x)[0].backward(upstream), lambda: ours(x)[0].backward(upstream)]
    repeats = min(int(500 / medians(training, 0)[0]) + 1, 50)

    rounds: dict[str, list[list[float]]] = {key: [] for key in PASSES}  # nn.LSTM's time, and then ours
    best_rate = 0.0
    for _ in range(args.rounds):
        with torch.no_grad():
            forward = medians([lambda: theirs(x), lambda: ours(x)], ROUND_SECONDS)
        command = run_command(args, shape, repeats)
        for key, times in zip(PASSES, (forward, medians(training, ROUND_SECONDS)), strict=True):
            rounds[key].append([*times, command[key]])
        best_rate = max(best_rate, *(2 * 2048**3 / timed(lambda: square @ square.T) for _ in range(4)))

    rows = []
    for key, target in zip(PASSES, TARGETS[args.device][shape], strict=True):
        peer, *own = (statistics.median(times) for times in zip(*rounds[key], strict=True))
        for name, ms in zip(("lathe.torch", "lathe bench"), own, strict=True):
            share = PASSES[key] * 16 * width**2 * batch * steps / ms / best_rate
            # A wide layer is large matmuls for both, so the CPU's limit may come before the ratio.
            at_limit = args.device == "cpu" and width >= 512 and share >= ENOUGH_OF_THE_LIMIT
            met = peer / ms >= target or at_limit
            figures = [
                f"{ms:,.2f}",
                f"{peer:,.2f}",
                f"{peer / ms:.2f}",
                f"{share:.0%} of {best_rate / 1e6:,.0f}",
            ]
            rows.append([str(shape), key, name, *figures, "met" if met else "MISSED"])
    return rows


def compare_compiled(args: argparse.Namespace, kinds: list[Any]) -> list[list[str]]:
    """Batch 32 and width 64, with a layer before the LSTM and one after it."""

    def model_of(kind: Any) -> Any:
        class Model(torch.nn.Sequential):  # type: ignore[misc]
            def forward(self, x: Any) -> Any:
                return self[2](self[1](self[0](x).relu())[0])

        lstm = kind(64, 64, batch_first=True)
        return Model(torch.nn.Linear(64, 64), lstm, torch.nn.Linear(64, 10)).to(args.device)

    models = [model_of(kind) for kind in kinds]
    example = torch.randn(32, 128, 64, device=args.device)
    exported = torch.export.export(models[1], (example,), dynamic_shapes=({1: torch.export.Dim("steps")},))
    models.append(torch.compile(exported.module(), dynamic=True, fullgraph=True))

    def row_at(length: int) -> list[str]:
        x = torch.randn(32, length, 64, device=args.device)
        works = [lambda: models[0](x), lambda: models[1](x), lambda: models[2](x)]
        medians(works, 0)
        times = medians(works, args.rounds * ROUND_SECONDS)
        return [str(length), *(f"{ms:,.3f}" for ms in times), "met" if times[2] <= times[0] else "MISSED"]

    with torch.no_grad():
        return [row_at(length) for length in ((1,) if args.small else (1, 77, 4096))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lathe", type=Path, default=Path("build/lathe"), help="the program")
    parser.add_argument("--device", choices=list(TARGETS), default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--small", action="store_true", help="only the first shape, or only a length of 1")
    args = parser.parse_args()
    # A package that was built beside the program comes before an installed one.
    sys.path.insert(0, str(args.lathe.parent / "python"))
    from lathe.torch import LSTM

    kinds = [torch.nn.LSTM, LSTM]
    if args.compile:
        heading = ["Length", "Eager nn.LSTM, ms", "Eager lathe.torch", "Exported and compiled", "Target"]
        rows = compare_compiled(args, kinds)
    else:
        heading = ["Shape", "Pass", "Program", "Lathe", "nn.LSTM", "Ratio", "GFLOP/s", "Target"]
        shapes = list(TARGETS[args.device])[: 1 if args.small else None]
        rows = [row for shape in shapes for row in compare_layers(args, kinds, shape)]
    print_table(heading, rows)
    sys.exit(any(row[-1] != "met" for row in rows))


if __name__ == "__main__":
    main()
