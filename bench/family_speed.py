"""Time LoRA against PEFT, and decoding against llama.cpp, on the presets of the other model families.

The programs take turns in each round, and so does Lathe's llama-135m, whose rate of useful FLOPs is the
yardstick for the family's.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from lengths import starting_at
from llama_bench import LlamaBench
from resident_peer import ResidentPeer
from rival.models import active_weights, random_model
from rival.settings import Settings
from rival.shapes import PRESETS
from runner import Runner
from tables import note, print_table, summary, verdict
from workloads import TARGET_SHAPE

# The least ratio over PEFT. This share of llama-135m's rate of FLOPs also meets the target.
TARGETS = {"qwen3_5-300m": 4, "qwen3_moe-300m": 4, "gemma4-300m": 3}
ENOUGH_OF_LLAMAS_RATE = 0.85


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def lora_row(runner: Runner, batch: int, rounds: int) -> list[str]:
    flags, llama = f"--batch {batch}", replace(runner, shape=TARGET_SHAPE)
    speeds: dict[str, list[float]] = {"Lathe": [], TARGET_SHAPE: [], "PEFT": []}
    with contextlib.closing(ResidentPeer(runner, "finetune", f"{flags} --sort", rounds)) as peft:
        for number in range(rounds):
            lengths = starting_at(runner.lengths(), number * batch)
            turns = [one.lathe_bench("finetune", f"{flags} --steps 1", lengths) for one in (runner, llama)]
            for who, figures in zip(speeds, [*turns, peft.turn(1)], strict=True):
                note(f"{runner.shape} {number + 1}/{rounds}, {who}: {json.dumps(figures)}")
                speeds[who].append(figures["tokens_per_s"])
    work = active_weights(PRESETS[runner.shape]) / active_weights(PRESETS[TARGET_SHAPE])
    over_peft = ratios(speeds["Lathe"], speeds["PEFT"])
    shares = [work * ratio for ratio in ratios(speeds["Lathe"], speeds[TARGET_SHAPE])]
    target = TARGETS[runner.shape]
    met = statistics.median(over_peft) >= target or statistics.median(shares) >= ENOUGH_OF_LLAMAS_RATE
    return [
        runner.shape,
        summary(speeds["Lathe"]),
        summary(speeds["PEFT"]),
        summary(over_peft, "{:.2f}x"),
        summary(shares, "{:.0%}"),
        f"{target}x or {ENOUGH_OF_LLAMAS_RATE:.0%}: {verdict(met)}",
    ]


def decoding_rows(runner: Runner, programs: Path, rounds: int) -> list[list[str]]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        random_model(Settings(PRESETS[runner.shape]), "bf16").save_pretrained(model)
        rival = LlamaBench(runner, programs, str(model), Path(folder))
        for quantize in (None, "int4"):
            rival.gguf(quantize)
            flags = "--batch 1 --steps 1" + (f" --quantize {quantize}" if quantize else "")
            ours, theirs = [], []
            for _ in range(rounds):
                ours.append(runner.lathe_bench("generate", flags)["tokens_per_s"])
                theirs.append(rival.turn("generate", quantize, 1)["tokens_per_s"])
            ratio = ratios(ours, theirs)
            cells = [summary(ours), summary(theirs), summary(ratio, "{:.2f}x")]
            name = f"{runner.shape}, {quantize or 'bf16'}"
            rows.append([name, *cells, f"1x: {verdict(statistics.median(ratio) >= 1)}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--lathe", type=Path, default=Path("build/lathe"), help="the program")
    add("--llama-cpp", type=Path, help="the folder of llama-bench; without it, decoding is not timed")
    add("--no-lora", action="store_true", help="time only decoding")
    add("--shapes", nargs="+", choices=TARGETS, default=list(TARGETS))
    add("--batch", type=int, default=16, help="examples in a LoRA step (default: %(default)s)")
    add("--rounds", type=int, default=3, help="(default: %(default)s)")
    args = parser.parse_args()
    if min(args.batch, args.rounds) < 1:
        parser.error("--batch and --rounds must be at least 1")
    if args.no_lora and not args.llama_cpp:
        parser.error("--no-lora leaves nothing to time without --llama-cpp")
    for path in (args.lathe, *([args.llama_cpp / "llama-bench"] if args.llama_cpp else [])):
        if not path.is_file():
            parser.error(f"{path} does not exist")

    runners = [Runner(args.lathe.resolve(), None, "cpu", shape, rival="own") for shape in args.shapes]
    if not args.no_lora:
        heading = ["LoRA, tokens/s", "Lathe", "PEFT", "Ratio", "Share of llama-135m's FLOP/s", "Target"]
        print_table(heading, [lora_row(runner, args.batch, args.rounds) for runner in runners])
    if args.llama_cpp:
        rows = [row for runner in runners for row in decoding_rows(runner, args.llama_cpp, args.rounds)]
        print_table(["Decoding, tokens/s", "Lathe", "llama.cpp", "Ratio", "Target"], rows)


if __name__ == "__main__":
    main()
