"""Time two lathe programs in turn on the workloads of `make bench`, and print the ratios of their speeds.

A ratio above 1 means that --lathe is faster than OTHER_LATHE.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import scaling
import start
from rounds import lathe_turn
from runner import Runner, time_output
from tables import note, print_table, summary
from workloads import AVX2, DEFAULT_MODEL, GROUPS, MACHINE_RATES, TARGET_SHAPE, WORKLOADS

PARTS = [*GROUPS["speed"], *GROUPS["avx2"], "start", "scaling"]


@dataclass(frozen=True)
class Sample:
    speed: float
    peak_gib: float


# Runs one program once in the round of that number, and gives a sample for each of its rows in the table.
Turn = Callable[[Runner, int], dict[str, Sample]]


def workload_turn(part: str, steps: int | None, runner: Runner, number: int) -> dict[str, Sample]:
    workload = WORKLOADS[part.removeprefix(AVX2)]
    runner = runner.held_to_avx2() if part.startswith(AVX2) else runner
    figures = lathe_turn(runner, workload, steps or workload.steps_on(runner.device), number)
    rates = MACHINE_RATES if workload.command == "machine" else {"tokens/s": "tokens_per_s"}
    return {f"{part}, {unit}": Sample(figures[key], figures["peak_gib"]) for unit, key in rates.items()}


def start_turn(model: str, runner: Runner, number: int) -> dict[str, Sample]:
    line = start.lathe_line(runner, model)
    if number == 0:
        time_output(line, runner.environment())  # downloads the model and fills the page cache
    figures = time_output(line, start.offline(runner))[1]
    return {"start, starts/s": Sample(1 / figures["seconds"], figures["peak_gib"])}


def scaling_turn(job: scaling.Job, folder: Path, runner: Runner, _number: int) -> dict[str, Sample]:
    figures = job.run(scaling.with_small_model(runner, folder))
    speed = job.tokens() / figures["seconds"]
    return {f"scaling {scaling.name_of(job)}, tokens/s": Sample(speed, figures["peak_gib"])}


def turns_of(args: argparse.Namespace, folder: Path) -> Iterator[Turn]:
    for part in dict.fromkeys(part for word in args.workloads for part in GROUPS.get(word, [word])):
        if part == "start":
            yield partial(start_turn, args.model)
        elif part == "scaling":
            yield from (partial(scaling_turn, job, folder) for job in scaling.JOBS)
        else:
            yield partial(workload_turn, part, args.steps)


def play(
    turns: list[Turn], ours: Runner, other: Runner, rounds: int
) -> dict[str, list[tuple[Sample, Sample]]]:
    """For each row, our sample and the other program's in every round."""
    rows = defaultdict(list)
    for number in range(rounds):
        started = time.perf_counter()
        for turn in turns:
            # They swap places in each round, so that a drift in the machine's speed favours neither.
            if number % 2 == 0:
                our_samples, other_samples = turn(ours, number), turn(other, number)
            else:
                other_samples, our_samples = turn(other, number), turn(ours, number)
            for name, sample in our_samples.items():
                theirs = other_samples[name]
                rows[name].append((sample, theirs))
                note(f"{number + 1}/{rounds} {name}: {sample.speed:,.1f} against {theirs.speed:,.1f}")
        note(f"Round {number + 1} took {time.perf_counter() - started:.0f} s.")
    return rows


def cells_of(pairs: list[tuple[Sample, Sample]]) -> list[str]:
    sides = list(zip(*pairs, strict=True))
    ratios = [ours.speed / other.speed for ours, other in pairs]
    return [
        *(summary([sample.speed for sample in side]) for side in sides),
        summary(ratios, "{:.2f}x"),
        f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "-",
        " / ".join(f"{max(sample.peak_gib for sample in side):.2f}" for side in sides),
    ]


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Parts: {', '.join([*GROUPS, *PARTS])}.")
    add = parser.add_argument
    add(
        "other",
        type=Path,
        metavar="OTHER_LATHE",
        help="the program to compare with, such as an earlier build",
    )
    add("--lathe", type=Path, default=Path("build/lathe"), help="the program to check (default: %(default)s)")
    add(
        "--workloads",
        nargs="+",
        choices=[*GROUPS, *PARTS],
        default=["speed"],
        metavar="PART",
        help="what to run (default: speed)",
    )
    add("--rounds", type=int, default=4, help="an even number is fairest (default: %(default)s)")
    add("--steps", type=int, help="timed steps in a turn (default: 1, or 3 for prefill and on a GPU)")
    add("--shape", default=TARGET_SHAPE, help="a preset or a config.json (default: %(default)s)")
    add("--model", default=DEFAULT_MODEL, help="the real weights that start loads (default: %(default)s)")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["f32", "bf16"], help="default: bf16 where it is native")
    args = parser.parse_args()
    if args.rounds < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--rounds and --steps must be at least 1")
    for program in (args.lathe, args.other):
        if not program.is_file():
            parser.error(f"{program} is not a file: name a lathe program, such as build/lathe")
    return args


def main() -> None:
    args = read_arguments()
    ours = Runner(args.lathe.resolve(), None, args.device, args.shape, args.dtype)
    with tempfile.TemporaryDirectory() as folder:
        turns = list(turns_of(args, Path(folder)))
        rows = play(turns, ours, replace(ours, program=args.other.resolve()), args.rounds)
    heading = [f"{args.shape} on {args.device}", "Lathe", "Other", "Ratio", "Range", "Peak GiB"]
    print_table(heading, [[name, *cells_of(pairs)] for name, pairs in rows.items()])
    print(f"\nA ratio above 1 means that {args.lathe} is faster than {args.other}.")
    print("Figures are medians over the rounds, ± half their range. Ratios are taken within each round.")


if __name__ == "__main__":
    main()
