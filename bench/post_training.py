"""Times a step of DPO or GRPO against TRL's, and a GRPO step against the work that it cannot do without."""

import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, median

from bench_rewards import command_for
from rounds import Round
from runner import Figures, Runner, run, time_output
from tables import note, print_table, summary, verdict
from word_problems import Row, read_rows, rows_of, write_rows
from workloads import LATHE

TRL, PARTS = "TRL", "rollouts and LoRA"
TRL_SCRIPT = Path(__file__).resolve().with_name("trl_bench.py")
MOST_MEMORY_RATIO, MOST_OF_PARTS = 0.25, 1.2
# Both programs' flags for a constant learning rate are the same but for these.
CONSTANT_RATE = ["--schedule", "constant", "--warmup", "0"]


@dataclass(frozen=True)
class Workload:
    batch: int
    micro_batch: int  # TRL's; Lathe packs by tokens
    least_ratio: float
    flags: str = ""


WORKLOADS = {"dpo": Workload(8, 2, 7), "grpo": Workload(4, 8, 10, "-n 8 --max-new-tokens 64")}


def trl_figures(runner: Runner, *words: object) -> Row:
    """In the dtype that Lathe uses."""
    dtype = runner.lathe("info", "--json")["dtype"]
    line = [sys.executable, TRL_SCRIPT, *words, "--device", runner.device, "--dtype", dtype]
    return runner.figures_of([str(word) for word in line])


def planned_gib(line: list[str]) -> float:
    """What Lathe allocates on a GPU."""
    planned = re.search(r"([\d.]+) ([KMG])iB of memory", run(*line, "--dry-run").stdout)
    assert planned
    return float(planned[1]) / 1024.0 ** "GMK".index(planned[2])


def lathe_turn(runner: Runner, name: str, flags: list[object], out: Path) -> Figures:
    """The first step warms up."""
    reward = ["--reward-command", command_for("digits")] if name == "grpo" else []
    line = runner.lathe_line(name, *flags, *reward, *CONSTANT_RATE, "--out", out, "--overwrite")
    peak = time_output(line, runner.environment())[1]["peak_gib"]
    seconds = mean(row["seconds"] for row in read_rows(out / "metrics.jsonl")[1:])
    return {"seconds": seconds, "peak_gib": peak if runner.device == "cpu" else planned_gib(line)}


def parts_turn(runner: Runner, out: Path) -> Figures:
    """The run's own rollouts, and `lathe bench finetune` on the lengths of its prompts and answers."""
    samples, seconds = read_rows(out / "samples.jsonl"), []
    for row in read_rows(out / "metrics.jsonl")[1:]:
        trained = [sample for sample in samples if sample["step"] == row["step"] and sample["advantage"]]
        prompts = {sample["index"]: len(sample["prompt_ids"]) - 1 for sample in trained}
        lengths = [*prompts.values(), *(len(sample["ids"]) for sample in trained)]
        seconds.append(row["rollout_seconds"])
        if lengths:
            lora = runner.lathe_bench("finetune", f"--batch {len(lengths)} --steps 1", lengths)
            seconds[-1] += sum(lengths) / lora["tokens_per_s"]
    return {"seconds": mean(seconds)}


def measure(runner: Runner, name: str, model: str, rounds: int, steps: int = 1) -> Iterator[Round]:
    """`model` must have the runner's shape."""
    workload = WORKLOADS[name]
    gsm8k = runner.peers and runner.peers.parent / "data/gsm8k-train.jsonl"
    rows = rows_of(name, gsm8k if gsm8k and gsm8k.is_file() else None, (steps + 1) * workload.batch)
    has_trl = runner.has_pytorch and find_spec("trl")
    if not has_trl:
        note(f"{name}: without TRL, Lathe runs alone.")
    with tempfile.TemporaryDirectory() as folder:
        data, out = write_rows(Path(folder) / "rows.jsonl", rows), Path(folder) / "out"
        flags = [
            "--model",
            model,
            "--data",
            data,
            "--steps",
            steps + 1,
            "--batch",
            workload.batch,
            "--lr",
            1e-4,
        ]
        flags += workload.flags.split()
        for number in range(1, rounds + 1):
            turns = {LATHE: lathe_turn(runner, name, flags, out)}
            if name == "grpo":
                turns[PARTS] = parts_turn(runner, out)
            if has_trl:
                theirs = trl_figures(runner, name, *flags, "--micro-batch", workload.micro_batch)
                turns[TRL] = {"seconds": mean(theirs["seconds"][1:]), "peak_gib": theirs["peak_gib"]}
            note(f"{name} {number}/{rounds}: {turns}")
            yield turns


def table_rows(name: str, rounds: list[Round]) -> list[list[str]]:
    """Each has a title, both figures with their ratio, the target and the verdict."""

    def row(title: str, who: str, key: str, form: str, most: float) -> list[str]:
        ours, theirs = ([one[side][key] for one in rounds] for side in (LATHE, who))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        if (who, key) == (TRL, "seconds"):
            shown, target = summary([1 / ratio for ratio in ratios], "{:.1f}x"), f"{1 / most:.0f}x as fast"
        else:
            shown, target = summary(ratios, "{:.2f}"), f"at most {most}"
        cells = [f"{summary(ours, form)} ({shown})", summary(theirs, form)]
        return [f"{name.upper()}, {title}", *cells, target, verdict(median(ratios) <= most)]

    rows = []
    if TRL in rounds[0]:
        rows.append(row("a step against TRL's", TRL, "seconds", "{:.2f} s", 1 / WORKLOADS[name].least_ratio))
        rows.append(row("peak memory against TRL's", TRL, "peak_gib", "{:.2f} GiB", MOST_MEMORY_RATIO))
    if PARTS in rounds[0]:
        rows.append(row(f"a step against its {PARTS}", PARTS, "seconds", "{:.2f} s", MOST_OF_PARTS))
    return rows


def print_results(parts: dict[str, list[Round]]) -> None:
    rows = [row for name in WORKLOADS if name in parts for row in table_rows(name, parts[name])]
    print_table(["Post-training", "Lathe (ratio)", "Other", "Target", "Result"], rows)
