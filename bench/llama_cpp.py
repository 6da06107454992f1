"""Compare the perplexity of int8 and int4 with that of llama.cpp's Q8_0 and Q4_0, on one model.

It needs llama-perplexity and llama-quantize, and the model as a GGUF file. `make bench` compares their speed.
"""

import argparse
import json
import math
import re
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from runner import run
from tables import print_table, verdict

THEIR_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
WINDOW = 512
MOST_PERPLEXITY_RATIO = 1.01
# Unquantized, the two differ only by rounding. More than this means that they scored different things.
MOST_DISAGREEMENT = 0.005


class Comparison:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.files: dict[str | None, Path] = {None: args.gguf}
        for ours, theirs in THEIR_TYPES.items():
            self.files[ours] = folder / f"{theirs}.gguf"
            run(args.llama_cpp / "llama-quantize", args.gguf, self.files[ours], theirs)

    def lathe(self, kind: str | None, *words: object) -> str:
        flags = ["--device", "cpu", "--threads", self.args.threads, *(["--quantize", kind] if kind else [])]
        return run(self.args.lathe, *words, *flags).stdout

    def llama_cpp(self, kind: str | None, tool: str, *words: object) -> subprocess.CompletedProcess[str]:
        return run(
            self.args.llama_cpp / tool, "-m", self.files[kind], "-t", self.args.threads, "-ngl", 0, *words
        )

    def their_perplexity(self, kind: str | None, *words: object) -> float:
        flags = f"-c {WINDOW} -b {WINDOW} --chunks {self.args.windows}".split()
        done = self.llama_cpp(kind, "llama-perplexity", "-f", self.args.text, *flags, *words)
        found = re.search(r"Final estimate: PPL = (\S+)", done.stdout + done.stderr)
        if not found:
            sys.exit(f"llama-perplexity gave no result:\n{done.stderr[-4000:]}")
        return float(found[1])

    def write_their_windows(self, logits: Path, rows: Path) -> None:
        """The file of logits starts with the tokens that llama-perplexity read."""
        with logits.open("rb") as file:
            _, window, _, count = struct.unpack("=8s3i", file.read(20))
            windows = [list(struct.unpack(f"={window}i", file.read(4 * window))) for _ in range(count)]
        # Where the text starts with a BOS token, it puts one over the first token of every window.
        first = windows[0][0]
        if first == json.loads((self.args.model / "config.json").read_text()).get("bos_token_id"):
            windows = [[first, *ids[1:]] for ids in windows]
        rows.write_text("".join(json.dumps({"ids": ids}) + "\n" for ids in windows))

    def our_perplexity(self, kind: str | None, rows: Path) -> float:
        """Like theirs, of the predictions made in the second half of each window."""
        lines = self.lathe(kind, "score", "--model", self.args.model, "--input", rows).splitlines()
        return math.exp(
            -statistics.fmean(x for line in lines for x in json.loads(line)["logprobs"][WINDOW // 2 :])
        )

    def perplexity_rows(self) -> list[list[str]]:
        logits, rows = self.folder / "logits", self.folder / "windows.jsonl"
        theirs = self.their_perplexity(None, "--save-all-logits", logits)
        self.write_their_windows(logits, rows)
        ours = self.our_perplexity(None, rows)
        if abs(ours / theirs - 1) > MOST_DISAGREEMENT:
            sys.exit(
                f"Unquantized, the perplexities are {ours:.3f} and {theirs:.3f}. Is --gguf the same model?"
            )
        table = [["unquantized", f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.4f}", "-"]]
        for kind, their_type in THEIR_TYPES.items():
            ours, theirs = self.our_perplexity(kind, rows), self.their_perplexity(kind)
            target = f"{MOST_PERPLEXITY_RATIO}: {verdict(ours / theirs <= MOST_PERPLEXITY_RATIO)}"
            table.append(
                [f"{kind} / {their_type}", f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.4f}", target]
            )
        return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lathe", type=Path, default=Path("build/lathe"), help="the program")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--model", type=Path, required=True, help="a Hugging Face folder")
    parser.add_argument("--gguf", type=Path, required=True, help="the same model, not quantized")
    parser.add_argument("--threads", type=int, required=True, help="for both programs")
    parser.add_argument("--text", type=Path, required=True, help="the file to score")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens to score (default: 16)")
    args = parser.parse_args()
    if min(args.threads, args.windows) < 1:
        parser.error("--threads and --windows must be at least 1")
    tools = [args.llama_cpp / f"llama-{name}" for name in ("quantize", "perplexity")]
    for path in (args.lathe, *tools, args.model / "config.json", args.gguf, args.text):
        if not path.is_file():
            parser.error(f"{path} does not exist")
    args.lathe, args.llama_cpp = args.lathe.resolve(), args.llama_cpp.resolve()

    with tempfile.TemporaryDirectory() as folder:
        rows = Comparison(args, Path(folder)).perplexity_rows()
    print_table(["Perplexity", "Lathe", "llama.cpp", "Ratio", "Target"], rows)


if __name__ == "__main__":
    main()
