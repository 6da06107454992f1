"""Time `lathe finetune` to the end of its first step on a file of examples, and on ten times as many.

The model is tiny, so that the time and the memory are those of the data. Memory is the whole process's peak,
less that of a run on a hundred rows, and is set against 4 bytes a token.
"""

import argparse
import csv
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

# What "linear" and "near that of the ids" allow for noise, for each example's place and for the allocator.
MOST_TIME_RATIO = 11
MOST_MEMORY_RATIO = 1.5
# For a process of its own, because a child's peak memory starts from its parent's size.
TO_PARQUET = (
    "import sys, pyarrow.json, pyarrow.parquet; "
    "pyarrow.parquet.write_table(pyarrow.json.read_json(sys.argv[1]), sys.argv[1])"
)


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float
    tokens: int


def write_examples(path: Path, count: int) -> Path:
    numbers = random.Random(0)
    sums = ((numbers.randrange(10**6), numbers.randrange(10**3)) for _ in range(count))
    rows = (
        (
            f"A shop has {a} apples, and gets {b} more. How many has it now?",
            f"It has {a} + {b} = {a + b} apples.",
        )
        for a, b in sums
    )
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.writer(file)
            writer.writerow(["prompt", "completion"])
            writer.writerows(rows)
        else:
            file.writelines(
                json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in rows
            )
    if path.suffix == ".parquet":
        subprocess.run([sys.executable, "-c", TO_PARQUET, path], check=True)
    return path


def run_lathe(options: argparse.Namespace, *words: str | Path) -> tuple[str, float]:
    """What it printed, and its peak memory in MiB."""
    line = [options.lathe, *words, "--device=cpu", f"--threads={options.threads}", "--steps=1", "--overwrite"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        assert job.stdout
        output = job.stdout.read().decode()
        _, status, usage = os.wait4(job.pid, 0)
    if status != 0:
        sys.exit(output)
    return output, usage.ru_maxrss / 1024


def first_step(options: argparse.Namespace, model: Path, data: Path) -> Run:
    style = ["--prompt-style", options.prompt_style] if options.prompt_style else []
    start = time.perf_counter()
    output, peak = run_lathe(
        options, "finetune", "--model", model, "--data", data, "--out", f"{model}-tuned", *style
    )
    seconds = time.perf_counter() - start
    tokens = re.findall(r"examples, ([\d,]+) tokens", output)[0]
    return Run(seconds, peak, int(tokens.replace(",", "")))


def scale(options: argparse.Namespace, model: Path, extension: str) -> bool:
    counts = [100, options.rows // 10, options.rows]
    files = [write_examples(model.with_name(f"{count}{extension}"), count) for count in counts]
    rounds = [[first_step(options, model, file) for file in files] for _ in range(options.rounds)]
    seconds = [statistics.median(run.seconds for run in runs) for runs in zip(*rounds, strict=True)]
    runs = rounds[0]
    for count, taken, run in zip(counts, seconds, runs, strict=True):
        print(
            f"{extension:<9}{count:>10,} rows {taken:6.2f} s {run.peak_mib:6.0f} MiB, "
            f"of which ids {4 * run.tokens / 2**20:.0f}"
        )
    time_ratio = seconds[2] / seconds[1]
    memory_ratio = (runs[2].peak_mib - runs[0].peak_mib) * 2**20 / (4 * runs[2].tokens)
    print(f"{time_ratio:.1f} times the time for 10 times the rows; {memory_ratio:.2f} times the ids' memory")
    return time_ratio <= MOST_TIME_RATIO and memory_ratio <= MOST_MEMORY_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="bytes", help="a file, a folder, a hub name or 'bytes'")
    parser.add_argument("--prompt-style", help="adds the cost of a chat template")
    parser.add_argument("--lathe", type=Path, default=Path(__file__).parents[1] / "build/lathe")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the larger file")
    parser.add_argument("--rounds", type=int, default=3)
    formats = [".jsonl", ".csv", ".parquet"]
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, text = Path(folder, "model"), Path(folder, "text.txt")
        text.write_text("one two three " * 1000)
        shape = ["--arch=llama", "--layers=1", "--hidden=32", "--heads=1", "--seq=512", "--batch=1"]
        run_lathe(
            options, "pretrain", "--data", text, "--tokenizer", options.tokenizer, "--out", model, *shape
        )
        met = [scale(options, model, extension) for extension in options.formats]
    print("Every target is met." if all(met) else "A target is missed.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
