"""Train with Lathe's GRPO and with TRL's for the same number of steps, and compare their held-out rewards.

The task is to write a number in digits, within four tokens. `lathe generate` samples from both programs'
adapters, with the same random numbers.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from bench_rewards import command_for, number
from post_training import CONSTANT_RATE, TRL, trl_figures
from reward_chart import reward_svg
from runner import Runner, run
from tables import note, print_table, verdict
from word_problems import Row, read_rows, write_rows
from workloads import DEFAULT_MODEL, LATHE, TARGET_SHAPE

STEPS, BATCH, GROUP, NEW_TOKENS, RATE = 12, 2, 8, 4, 1e-3
HELD_OUT, HELD_OUT_SAMPLES = 24, 8
ONES = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


def task_rows() -> list[Row]:
    rows = []
    for tens, tens_word in enumerate(TENS, 2):
        for ones, ones_word in enumerate(ONES, 1):
            turns = {"system": "Be brief.", "user": f"Write {tens_word}-{ones_word} in digits."}
            prompt = [{"role": role, "content": content} for role, content in turns.items()]
            rows.append({"prompt": prompt, "answer": f"{tens}{ones}"})
    generator = random.Random(0)
    return sorted(rows, key=lambda _: generator.random())


def held_out_reward(runner: Runner, file: Path, *model: object) -> float:
    flags = f"-n {HELD_OUT_SAMPLES} --max-new-tokens {NEW_TOKENS} --temperature 1 --top-k 0 --top-p 1 --json"
    lines = run(*runner.lathe_line("generate", *model, "--input", file, *flags.split())).stdout.split("\n")
    rows, samples = read_rows(file), [json.loads(line) for line in lines if line]
    return mean(number(sample["text"], rows[sample["index"]]["answer"]) for sample in samples)


def run_seed(runner: Runner, model: str, seed: int, folder: Path) -> dict[str, Any]:
    """For each program, the reward of every step and the held-out reward after the last."""
    flags: list[object] = [
        "--model",
        model,
        "--data",
        folder / "training.jsonl",
        "--seed",
        seed,
        "--lr",
        RATE,
    ]
    flags += ["--steps", STEPS, "--batch", BATCH, "-n", GROUP, "--max-new-tokens", NEW_TOKENS]
    outs = {who: folder / f"{who}-{seed}" for who in (LATHE, TRL)}
    ours = ["--reward-command", command_for("number"), *CONSTANT_RATE, "--out", outs[LATHE]]
    run(*runner.lathe_line("grpo", *flags, *ours))
    metrics = read_rows(outs[LATHE] / "metrics.jsonl")
    theirs = ["--reward", "number", "--micro-batch", BATCH * GROUP, "--out", outs[TRL]]
    results = {
        LATHE: {
            "rewards": [row["reward"] for row in metrics],
            "seconds": [row["seconds"] for row in metrics],
        },
        TRL: trl_figures(runner, "grpo", *flags, *theirs),
    }
    for who, out in outs.items():
        results[who]["held_out"] = held_out_reward(
            runner, folder / "held-out.jsonl", "--model", model, "--adapter", out
        )
        note(f"seed {seed}, {who}: {results[who]}")
    return results


def report(figures: dict[str, Any], chart: Path | None) -> None:
    runs = {who: [seed[who] for seed in figures["seeds"].values()] for who in (LATHE, TRL)}
    after = {who: [one["held_out"] for one in runs[who]] for who in runs}
    rows = [
        [
            who,
            f"{figures['before']:.3f}",
            " ".join(f"{reward:.3f}" for reward in after[who]),
            f"{mean(after[who]):.3f}",
            f"{mean(sum(one['seconds']) for one in runs[who]):.1f}",
        ]
        for who in runs
    ]
    print_table(
        ["Held-out reward", "Before", f"After {STEPS} steps, by seed", "Mean", "Seconds of training"], rows
    )
    if len(after[TRL]) > 1:
        spread = stdev(after[TRL])
        met = mean(after[LATHE]) > figures["before"] and mean(after[LATHE]) >= mean(after[TRL]) - spread
        print(f"\nAt least TRL's mean, within the deviation of its seeds ({spread:.3f}): {verdict(met)}")
    if chart:
        curves = {who: [one["rewards"] for one in runs[who]] for who in runs}
        title = f"GRPO on {figures['model'].rpartition('/')[2]}"
        chart.write_text(reward_svg(curves, title), encoding="utf-8")
        note(f"Drew {chart}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--lathe", type=Path, default=Path("build/lathe"))
    add("--model", default=DEFAULT_MODEL)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--json", type=Path, help="keeps the figures; seeds that it already holds are not run again")
    add("--chart", type=Path, help="an SVG file for the reward curves")
    args = parser.parse_args()
    runner = Runner(args.lathe.resolve(), None, args.device, TARGET_SHAPE, rival="own")
    is_kept = args.json and args.json.exists()
    figures = json.loads(args.json.read_text()) if is_kept else {"model": args.model, "seeds": {}}
    if figures["model"] != args.model:
        parser.error(f"{args.json} holds the figures of {figures['model']}")
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), task_rows()
        write_rows(folder / "training.jsonl", rows[HELD_OUT:])
        held_out = write_rows(folder / "held-out.jsonl", rows[:HELD_OUT])
        if "before" not in figures:
            figures["before"] = held_out_reward(runner, held_out, "--model", args.model)
        for seed in args.seeds:
            if str(seed) not in figures["seeds"]:
                figures["seeds"][str(seed)] = run_seed(runner, args.model, seed, folder)
            if args.json:
                args.json.write_text(json.dumps(figures, indent=1) + "\n")
    report(figures, args.chart)


if __name__ == "__main__":
    main()
