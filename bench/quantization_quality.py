"""Compare calibrated GGUF files with llama.cpp's, which get an importance matrix from the same tokens.

Both calibrate on the first half of a text. llama-perplexity scores every file on the second half.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from runner import run
from tables import note, print_table, verdict

WINDOW = 512
# The most perplexity that a mix should add to SmolLM2-135M-Instruct on WikiText-2.
AIMS = {"iq4_nl": 0.06, "q4_k_m": 0.025}


def perplexity(args: argparse.Namespace, file: Path, text: Path) -> float:
    flags = f"-c {WINDOW} -b {WINDOW} --chunks {args.windows} -t {args.threads} --no-warmup".split()
    done = run(args.llama_cpp / "llama-perplexity", "-m", file, "-f", text, *flags)
    found = re.search(r"Final estimate: PPL = (\S+)", done.stdout + done.stderr)
    if not found:
        sys.exit(f"llama-perplexity gave no result:\n{done.stderr[-4000:]}")
    note(f"{file.name}: {found[1]}")
    return float(found[1])


def spread_sample(lines: list[str], characters: int) -> str:
    """Lines from all over, so that a few windows stand for the whole."""
    return "".join(lines[:: max(sum(map(len, lines)) // characters, 1)])


def compare(args: argparse.Namespace, folder: Path) -> list[list[str]]:
    lines = args.text.read_text().splitlines(keepends=True)
    calibration, held_out = folder / "calibration.txt", folder / "held-out.txt"
    calibration.write_text(spread_sample(lines[: len(lines) // 2], 9 * args.tokens // 2))
    held_out.write_text(spread_sample(lines[len(lines) // 2 :], 5 * args.windows * WINDOW))
    export = [args.lathe, "export", "--model", args.model, "--threads", args.threads, "--overwrite"]
    exact, importance = folder / "f16.gguf", folder / "imatrix.gguf"
    run(*export, "--no-check", "--dtype", "fp16", "--out", exact)
    flags = f"-c {WINDOW} -b {WINDOW} --chunks {args.tokens // WINDOW} -t {args.threads} --no-ppl".split()
    run(args.llama_cpp / "llama-imatrix", "-m", exact, "-f", calibration, "-o", importance, *flags)
    unquantized = perplexity(args, exact, held_out)
    rows = []
    for mix in args.mixes:
        ours, theirs = folder / f"lathe-{mix}.gguf", folder / f"llama.cpp-{mix}.gguf"
        calibrated = ["--calibration", calibration, "--calibration-tokens", args.tokens]
        note(run(*export, "--quantize", mix, *calibrated, "--out", ours).stdout.splitlines()[0])
        line = [args.llama_cpp / "llama-quantize", "--imatrix", importance, exact, theirs, mix, args.threads]
        run(*line, shows_warnings=False)  # it warns of every matrix whose width needs another type
        our_rise, their_rise = (perplexity(args, file, held_out) / unquantized - 1 for file in (ours, theirs))
        our_size, their_size = (file.stat().st_size for file in (ours, theirs))
        met = our_rise < min(their_rise, AIMS.get(mix, their_rise)) and our_size <= their_size
        sizes = [f"{size / 1e6:.3f}" for size in (our_size, their_size)]
        rows.append([mix.upper(), f"{our_rise:.2%}", f"{their_rise:.2%}", *sizes, verdict(met)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lathe", type=Path, default=Path("build/lathe"), help="the program")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True, help="to calibrate on and to score")
    parser.add_argument("--threads", type=int, required=True, help="for both programs")
    parser.add_argument("--tokens", type=int, default=8192, help="to calibrate on (default: 8192)")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens to score (default: 16)")
    parser.add_argument("--mixes", nargs="+", default=list(AIMS), help="values of --quantize")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the files")
    args = parser.parse_args()
    args.lathe = args.lathe.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        rows = compare(args, folder)
    print_table(["Added perplexity", "Lathe", "llama.cpp", "Lathe's MB", "llama.cpp's MB", "Target"], rows)


if __name__ == "__main__":
    main()
