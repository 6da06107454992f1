"""Print how near a CPU's limits Lathe runs, and judge each workload by its target.

A share of a limit is taken within a round, from the rates that were measured at the start of that round.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import post_training
import scaling
from lengths import starting_at
from runner import Figures, Runner
from tables import note, print_table, summary, verdict
from workloads import DEFAULT_MODEL, LATHE, MACHINE_RATES, TARGET_SHAPE

# A quarter of llama-1b's layers and vocabulary. Its matmuls have the same shapes but for the head's, and even
# in int4 it is 170 MB, which no desktop's cache holds.
QUARTER_1B = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "vocab_size": 128256 // 4,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
PRODUCTS, MEMORY = "of the product rate", "of the memory rate"


@dataclass(frozen=True)
class Row:
    command: str
    flags: str
    limit: str | None = None  # PRODUCTS, MEMORY, or another row, to whose speed this one's is compared
    target: float | None = None
    gflop_per_token: float | None = None  # the necessary arithmetic, unless `lathe bench` counts it
    shape: str = TARGET_SHAPE
    # Steps before the timed ones. A step of many seconds needs none: what it lacks counts against it.
    untimed: int = 0
    steps: int = 1
    length: int | None = None  # of each example, in place of the usual mixture
    most_gib: float | None = None


ONE_PROMPT = "--batch 1 --seq 512"
# In the order of a round. Decoding comes first, as the memory's rate may change by the minute.
TARGETS = {
    "decoding": Row("generate", "--batch 1", MEMORY, 0.85, untimed=1),
    "decoding-1b-int4": Row(
        "generate", "--batch 1 --quantize int4", MEMORY, 0.8, shape="llama-1b", untimed=1
    ),
    "prefill": Row("prefill", ONE_PROMPT, PRODUCTS, 0.85, 0.23, untimed=1, steps=2),
    "prefill-4096": Row("prefill", "--batch 1 --seq 4096", PRODUCTS, 0.7, 0.354),
    "prefill-1b": Row("prefill", ONE_PROMPT, shape="llama-1b", untimed=1),
    **{
        f"prefill-1b-{kind}": Row(
            "prefill", f"{ONE_PROMPT} --quantize {kind}", "prefill-1b", 1.6, shape="llama-1b", untimed=1
        )
        for kind in ("int8", "int4")
    },
    "rollouts": Row("generate", "--batch 64", PRODUCTS, 0.75, 0.32),
    "lora": Row("finetune", "--batch 16", PRODUCTS, 0.75, 0.55),
    "lora-4096": Row("finetune", "--batch 1 --recompute mlp", PRODUCTS, 0.7, 1.03, length=4096, most_gib=2.5),
    # The first step has no weights to pack again, so it would flatter.
    "pretraining": Row("pretrain", "--batch 4 --seq 256", PRODUCTS, 0.8, 0.83, untimed=1),
}
FAMILIES = {
    f"{name}-{shape}": replace(row, shape=shape)
    for name, row in (
        ("decoding", Row("generate", "--batch 1", MEMORY)),
        ("lora", Row("finetune", "--batch 4", PRODUCTS, length=128)),
    )
    for shape in ("qwen3_5-300m", "qwen3_moe-300m", "gemma4-300m")
}
ROWS = {**TARGETS, **FAMILIES}
LSTM_FLAGS = {"lstm": [], "lstm-compiled": ["--compile"]}
GROUPS = {
    "targets": [*TARGETS, *LSTM_FLAGS],
    "families": list(FAMILIES),
    "objectives": list(post_training.WORKLOADS),
    "scaling": ["scaling"],
}
NAMES = [name for group in GROUPS.values() for name in group]
DEFAULT_ROWS = ["targets", "families=1", "objectives=1", "scaling=1"]

Round = dict[str, Figures]  # by row, and the limits under "machine"


def limits_of(runner: Runner) -> Figures:
    """The machine can do at least what the faster program did."""
    turns = [runner.torch_bench("machine", "")] if runner.has_pytorch else []
    turns.append(runner.lathe_bench("machine", ""))
    return {key: max(figures[key] for figures in turns) for key in MACHINE_RATES.values()}


def turn(runner: Runner, row: Row, number: int, quarter_1b: Path | None) -> Figures:
    """Without `quarter_1b`, nothing is shortened."""
    shape = str(quarter_1b) if quarter_1b and row.shape == "llama-1b" else row.shape
    flags = f"{row.flags} --steps {row.steps}" + (f" --untimed {row.untimed}" if quarter_1b else "")
    lengths = [row.length] if row.length else starting_at(runner.lengths(), 16 * number)
    return replace(runner, shape=shape).lathe_bench(row.command, flags, lengths)


def share_of(name: str, one: Round) -> float:
    row, figures = ROWS[name], one[name]
    speed = figures["tokens_per_s"]
    if row.limit == PRODUCTS:
        return speed * (row.gflop_per_token or figures["gflop_per_token"]) / one["machine"]["matmul_gflops"]
    if row.limit == MEMORY:
        return speed * figures["weight_bytes"] / 1e9 / one["machine"]["read_gb_per_s"]
    return speed / one[str(row.limit)]["tokens_per_s"]


def cells_of(name: str, rounds: list[Round]) -> list[str]:
    row, peak = ROWS[name], max(one[name]["peak_gib"] for one in rounds)
    share, targets = "-", []
    if row.limit:
        shares, form = [share_of(name, one) for one in rounds], "{:.2f}x" if row.limit in ROWS else "{:.0%}"
        share = f"{summary(shares, form)} {row.limit}"
        if row.target:
            targets.append(f"{form.format(row.target)}: {verdict(median(shares) >= row.target)}")
    if row.most_gib:
        targets.append(f"{row.most_gib} GiB: {verdict(peak <= row.most_gib)}")
    speed = summary([one[name]["tokens_per_s"] for one in rounds])
    return [name, str(len(rounds)), speed, share, f"{peak:.2f}", "; ".join(targets) or "-"]


def print_rows(runner: Runner, counts: dict[str, int], quarter_1b: Path | None) -> None:
    wanted = {name: counts.get(name, 0) for name in ROWS}
    for name, row in ROWS.items():
        if row.limit in ROWS:
            wanted[row.limit] = max(wanted[row.limit], wanted[name])
    # Every decoding row comes soon after the limits.
    order = sorted(ROWS, key=lambda name: ROWS[name].limit != MEMORY)
    rounds: list[Round] = []
    for number in range(max(wanted.values())):
        rounds.append(one := {"machine": limits_of(runner)})
        note(f"machine {number + 1}: {json.dumps(one['machine'])}")
        for name in (name for name in order if number < wanted[name]):
            started = time.perf_counter()
            one[name] = turn(runner, ROWS[name], number, quarter_1b)
            seconds = time.perf_counter() - started
            note(f"{name} {number + 1}/{wanted[name]}, {seconds:.0f} s: {json.dumps(one[name])}")
    if not rounds:
        return
    rates = [
        [label, summary([one["machine"][key] for one in rounds])] for label, key in MACHINE_RATES.items()
    ]
    print_table(["Limit", "Rate"], rates)
    title = "{dtype}, {instruction_set}, {threads} threads".format(**runner.lathe("info", "--json"))
    cells = [cells_of(name, rounds[:count]) for name, count in wanted.items() if count]
    print_table([title, "Rounds", "Tokens/s", "Share", "Peak GiB", "Target"], cells)
    if quarter_1b and any(count and ROWS[name].shape == "llama-1b" for name, count in wanted.items()):
        print("\nThe 1b rows ran a quarter of llama-1b's layers and vocabulary. --full runs all of it.")


def print_objectives(runner: Runner, counts: dict[str, int], model: str) -> None:
    alone = replace(runner, rival="none")
    parts = {
        name: list(post_training.measure(alone, name, model, counts[name]))
        for name in post_training.WORKLOADS
        if counts.get(name)
    }
    cells = [
        [name, str(len(rounds))]
        + [summary([one[LATHE][key] for one in rounds], "{:.2f}") for key in ("seconds", "peak_gib")]
        for name, rounds in parts.items()
    ]
    print_table(["Objective", "Rounds", "Seconds a step", "Peak GiB"], cells)
    post_training.print_results(parts)


def read_arguments() -> argparse.Namespace:
    epilog = f"Groups: {', '.join(GROUPS)}. Rows: {', '.join(NAMES)}."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW[=ROUNDS]", help=f"rows or groups (default: {' '.join(DEFAULT_ROWS)})")
    add("--lathe", type=Path, default=Path("build/lathe"), help="the program to time")
    add("--rounds", type=int, default=5, help="for a row that names none (default: %(default)s)")
    add("--full", action="store_true", help="warm every row up, and run all of llama-1b")
    add("--no-pytorch", action="store_true", help="take the limits from Lathe alone, and skip the LSTM")
    add("--dtype", choices=["f32", "bf16"], help="default: bf16 where it is native")
    add("--model", default=DEFAULT_MODEL, help="real weights for the objectives (default: %(default)s)")
    add("--shared", type=Path, help="a folder whose peers/lengths.txt replaces the built-in example lengths")
    args = parser.parse_args()
    args.counts = {}
    for word in args.rows or DEFAULT_ROWS:
        name, _, count = word.partition("=")
        if name not in [*GROUPS, *NAMES] or not (count or "0").isdecimal():
            parser.error(f"{word}: expected ROW or ROW=ROUNDS. {epilog}")
        args.counts |= dict.fromkeys(GROUPS.get(name, [name]), int(count or args.rounds))
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not args.lathe.is_file():
        parser.error(f"{args.lathe} does not exist: run make")
    if not args.no_pytorch and not find_spec("torch"):
        parser.error("this Python lacks torch. Run make bench once, or pass --no-pytorch.")
    return args


def main() -> None:
    args = read_arguments()
    peers = args.shared and args.shared / "peers"
    runner = Runner(args.lathe.resolve(), peers, "cpu", TARGET_SHAPE, args.dtype)
    runner = replace(runner, rival="none" if args.no_pytorch else "own")
    with tempfile.TemporaryDirectory() as folder:
        quarter_1b = Path(folder, "quarter-1b.json")
        quarter_1b.write_text(json.dumps(QUARTER_1B))
        print_rows(runner, args.counts, None if args.full else quarter_1b)
        if count := args.counts.get("scaling"):
            scaling.print_results(list(scaling.measure(runner, Path(folder), count)))
    for name, flags in LSTM_FLAGS.items():
        if (count := args.counts.get(name)) and runner.has_pytorch:
            script = [sys.executable, str(Path(__file__).with_name("lstm.py")), "--lathe", str(args.lathe)]
            subprocess.run([*script, "--small", "--rounds", str(count), *flags], check=False)  # 1 for a miss
    print_objectives(runner, args.counts, args.model)
    print("\nFigures are medians over the rounds, ± half their range.")


if __name__ == "__main__":
    main()
