"""Time `lathe corpus build` and the tokenizers library in turn, then Lathe on ten times the input.

Lathe is timed as a whole process, from loading the tokenizer to syncing the corpus. The library is timed only
while it encodes texts that are already in memory.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

DOCUMENT_CHARACTERS = 4000
# What "ten times the time and no more memory" allows for noise and for the allocator.
MOST_TIME_RATIO = 11
MOST_MEMORY_RATIO = 1.1

PEER = """
import json, sys, time
from tokenizers import Tokenizer
tokenizer = Tokenizer.from_file(sys.argv[1])
texts = [json.loads(line)["text"] for line in open(sys.argv[2], encoding="utf-8")]
start = time.perf_counter()
tokens = sum(len(one) for at in range(0, len(texts), 1000)
             for one in tokenizer.encode_batch_fast(texts[at : at + 1000]))
print(time.perf_counter() - start, tokens)
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    tokens: int
    peak_mib: float = 0


def write_input(path: Path, text: str, megabytes: int) -> Path:
    """`text` again and again: as rows if the name says so, or else as one document."""
    if path.suffix == ".jsonl":
        starts = range(0, len(text), DOCUMENT_CHARACTERS)
        text = "".join(json.dumps({"text": text[at : at + DOCUMENT_CHARACTERS]}) + "\n" for at in starts)
    data = text.encode()
    with path.open("wb") as file:
        for _ in range(max(round(megabytes * 1e6 / len(data)), 1)):
            file.write(data)
    return path


def run_lathe(options: argparse.Namespace, path: Path) -> Run:
    out = path.with_name("corpus")
    line = [
        options.lathe,
        "corpus",
        "build",
        path,
        "--tokenizer",
        options.tokenizer,
        "--out",
        out,
        "--no-eod",
    ]
    start = time.perf_counter()
    with subprocess.Popen(
        [*line, f"--threads={options.threads}"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as job:
        assert job.stdout
        output = job.stdout.read().decode()
        _, status, usage = os.wait4(job.pid, 0)
    seconds = time.perf_counter() - start
    if status != 0:
        sys.exit(output)
    facts = json.loads(subprocess.check_output([options.lathe, "corpus", "info", out, "--json"]))
    for extension in (".bin", ".idx"):
        out.with_suffix(extension).unlink()
    return Run(seconds, facts["tokens"], usage.ru_maxrss / 1024)


def run_peer(options: argparse.Namespace, path: Path) -> Run:
    settings = os.environ | {"RAYON_NUM_THREADS": str(options.threads), "TOKENIZERS_PARALLELISM": "true"}
    output = subprocess.check_output([sys.executable, "-c", PEER, options.tokenizer, path], env=settings)
    return Run(float(output.split()[0]), int(output.split()[1]))


def compare(options: argparse.Namespace, path: Path) -> bool:
    rounds = [(run_lathe(options, path), run_peer(options, path)) for _ in range(options.rounds)]
    if any(ours.tokens != theirs.tokens for ours, theirs in rounds):
        sys.exit(f"the two count different numbers of tokens: {rounds[0]}")
    rates: list[float] = []
    for name, runs in zip(("lathe", "tokenizers"), zip(*rounds, strict=True), strict=True):
        each = [run.tokens / run.seconds / 1e6 for run in runs]
        rates.append(statistics.median(each))
        print(f"{name:<12}{rates[-1]:6.2f} M tokens/s ({min(each):.2f} to {max(each):.2f})")
    print(f"{rates[0] / rates[1]:.2f} times the library's speed on {options.threads} threads")
    return rates[0] >= rates[1]


def scale(options: argparse.Namespace, path: Path, text: str) -> bool:
    small = run_lathe(options, write_input(path, text, options.megabytes))
    large = run_lathe(options, write_input(path, text, 10 * options.megabytes))
    path.unlink()
    time_ratio = large.seconds / small.seconds * 10 * small.tokens / large.tokens
    print(
        f"{path.name:<12}{large.tokens / small.tokens:.1f} times the input: {small.seconds:.2f} to "
        f"{large.seconds:.2f} s, {small.peak_mib:.0f} to {large.peak_mib:.0f} MiB"
    )
    return time_ratio <= MOST_TIME_RATIO and large.peak_mib <= MOST_MEMORY_RATIO * small.peak_mib


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a megabyte or so of prose, to be repeated")
    parser.add_argument("--tokenizer", type=Path, required=True, help="a tokenizer.json")
    parser.add_argument("--lathe", type=Path, default=Path(__file__).parents[1] / "build/lathe")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--megabytes", type=int, help="of the smaller input (default: 10 for each thread)")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    options.megabytes = options.megabytes or 10 * options.threads
    text = options.text.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        rows, book = Path(folder, "rows.jsonl"), Path(folder, "book.txt")
        met = [compare(options, write_input(rows, text, options.megabytes))]
        met += [scale(options, path, text) for path in (rows, book)]
    print("Every target is met." if all(met) else "A target is missed.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
