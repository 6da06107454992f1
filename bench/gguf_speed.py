"""Compare Lathe with llama.cpp on one GGUF file: decoding, prefill, memory and the time to the first token.

Without --gguf it writes a Q4_K_M file of random weights. Use a native build of llama.cpp.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import random_gguf
from llama_bench import FLAGS
from runner import Figures, time_output
from tables import note, print_table, summary, verdict

# By figure: its title, what Lathe is compared with, its format, and the bounds on their ratio.
ROWS = {
    "generate": ("Decoding, tokens/s", "llama.cpp", "", 1.3, None),
    "prefill": ("Prefill, tokens/s", "llama.cpp", "", 2.0, None),
    "peak_gib": ("Peak memory, GiB", "llama.cpp", "{:.2f}", None, 1.0),
    "cold": ("First token from disk, s", "reading the file", "{:.2f}", None, 1.5),
    "warm": ("First token from the page cache, s", "reading the file", "{:.2f}", None, 1.5),
}
LATHE_FLAGS = {"generate": [], "prefill": ["--seq", "512"]}
# In a process of its own, because a child's peak memory starts from its parent's.
READ = """
import sys, time
started = time.perf_counter()
contents = open(sys.argv[1], "rb").read()
print(time.perf_counter() - started)
"""


class Comparison:
    def __init__(self, args: argparse.Namespace, file: Path) -> None:
        self.args, self.file = args, file
        self.llama_bench = str(args.llama_cpp / "llama-bench")
        # A mapped file would count as memory beside the repacked weights. The flag has changed its name.
        usage = subprocess.run(
            [self.llama_bench, "--help"], capture_output=True, text=True, check=False
        ).stdout
        self.unmapped = "-lm none" if "--load-mode" in usage else "-mmp 0"

    def lathe_line(self, *words: str) -> list[str]:
        flags = ["--model", self.file, "--device", "cpu", "--threads", self.args.threads]
        return [str(word) for word in (self.args.lathe, *words, *flags)]

    def lathe(self, command: str) -> Figures:
        line = self.lathe_line("bench", command, "--batch", "1", "--steps", "1", *LATHE_FLAGS[command])
        text, usage = time_output(line)
        return {command: json.loads(text)["tokens_per_s"], "peak_gib": usage["peak_gib"]}

    def llama_cpp(self, command: str) -> Figures:
        """With the faster of its attention kernels."""
        flags = f"{FLAGS[command]} -t {self.args.threads} -ngl 0 -fa 0,1 {self.unmapped} -r 1 -o json".split()
        text, usage = time_output([self.llama_bench, "-m", str(self.file), *flags])
        return {command: max(one["avg_ts"] for one in json.loads(text)), "peak_gib": usage["peak_gib"]}

    def first_token(self) -> float:
        """From the start of the process to its end, as a token of random weights may print nothing."""
        line = self.lathe_line("generate", "--prompt", "Hi", "--max-new-tokens", "1", "--temperature", "0")
        started = time.perf_counter()
        subprocess.run(line, check=True, capture_output=True)
        return time.perf_counter() - started

    def read_file(self) -> float:
        return float(time_output([sys.executable, "-c", READ, str(self.file)])[0])

    def start_times(self, timed: Callable[[], float]) -> Figures:
        """The best of three runs in a row. A virtual machine may give idle memory back to its host, and the
        first run then pays ten times the usual price for each page."""

        def from_disk() -> float:
            with self.file.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return timed()

        return {"cold": min(from_disk() for _ in range(3)), "warm": min(timed() for _ in range(3))}

    def round(self) -> tuple[Figures, Figures]:
        """Lathe's figures, and those that they are compared with."""
        ours, theirs = (
            self.start_times(timed) | {"peak_gib": 0.0} for timed in (self.first_token, self.read_file)
        )
        for command in LATHE_FLAGS:
            for figures, turn in ((ours, self.lathe), (theirs, self.llama_cpp)):
                new = turn(command)
                figures.update(new, peak_gib=max(figures["peak_gib"], new["peak_gib"]))
        return ours, theirs


def print_results(rounds: list[tuple[Figures, Figures]]) -> None:
    table = []
    for key, (title, other, form, least, most) in ROWS.items():
        ours, theirs = ([one[side][key] for one in rounds] for side in (0, 1))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        met = (least or 0) <= median(ratios) <= (most or float("inf"))
        target = f"{f'at least {least}' if least else f'at most {most}'}: {verdict(met)}"
        table.append(
            [title, summary(ours, form), other, summary(theirs, form), summary(ratios, "{:.2f}"), target]
        )
    print_table(["Figure", "Lathe", "Compared with", "Its figure", "Ratio", "Target"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lathe", type=Path, default=Path("build/lathe"), help="the program")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder that holds llama-bench")
    parser.add_argument("--gguf", type=Path, help="the file to time")
    parser.add_argument("--shape", choices=random_gguf.SHAPES, default="llama-1b", help="of the random file")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for both programs")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if min(args.threads, args.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    for path in (args.lathe, args.llama_cpp / "llama-bench", *filter(None, [args.gguf])):
        if not path.is_file():
            parser.error(f"{path} does not exist")
    args.lathe = args.lathe.resolve()

    # Beside the program, because the usual temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=None if args.gguf else args.lathe.parent) as folder:
        file = args.gguf or Path(folder) / f"{args.shape}-Q4_K_M.gguf"
        if not args.gguf:
            with ProcessPoolExecutor(1) as other:
                other.submit(random_gguf.write, file, random_gguf.SHAPES[args.shape]).result()
        rounds = []
        for number in range(1, args.rounds + 1):
            rounds.append(Comparison(args, file).round())
            note(f"round {number}/{args.rounds}: {rounds[-1]}")
    print_results(rounds)


if __name__ == "__main__":
    main()
