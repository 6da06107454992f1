"""Time tensor and pipeline parallelism on two cores: two ranks of one thread against one rank of two threads.

Each turn is a run of `lathe pretrain`, whose steps have 16 micro-batches. The three take turns in each round.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from runner import run
from tables import note, print_table, summary, verdict

# As in llama-135m, the head is tied and takes a fifth of the work.
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "intermediate_size": 1408,
    "vocab_size": 12288,
    "tie_word_embeddings": True,
}
MICRO_BATCHES = 16
TARGET = 0.85
MODES = ["tensor", "pipeline"]
ALONE = "one rank"


def tokens_per_second(args: argparse.Namespace, mode: str, folder: Path) -> float:
    """The first step is left out, as it loads the weights and touches the memory."""
    line = [args.lathe, "pretrain", "--device", "cpu", "--shape", args.shape or folder / "config.json"]
    line += ["--data", folder / "text.txt", "--out", folder / "run", "--overwrite", "--val-split", 0]
    line += ["--seq", args.seq, "--max-tokens", args.seq, "--batch", MICRO_BATCHES, "--steps", args.steps + 1]
    if mode == ALONE:
        run(*line, "--threads", 2, shows_warnings=False)
    else:
        launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", 2]
        run(*launcher, *line, "--threads", 1, f"--{mode}-parallel", 2, shows_warnings=False)
    rows = [json.loads(row) for row in (folder / "run/metrics.jsonl").read_text().splitlines()]
    return float(statistics.median([row["tokens_per_s"] for row in rows if "tokens_per_s" in row][1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lathe", type=Path, default=Path("build/lathe"), help="the program")
    parser.add_argument("--shape", help="a preset or a config.json (default: a LLaMA of 30M parameters)")
    parser.add_argument("--seq", type=int, default=256, help="tokens in a micro-batch")
    parser.add_argument("--steps", type=int, default=2, help="timed in each turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    args = parser.parse_args()
    if not args.lathe.is_file():
        parser.error(f"{args.lathe} does not exist")
    args.lathe = args.lathe.resolve()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    speeds: dict[str, list[float]] = {mode: [] for mode in [ALONE, *args.modes]}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        (folder / "text.txt").write_text("".join(f"Turn {i} of the handle.\n" for i in range(20000)))
        for number in range(1, args.rounds + 1):
            for mode, values in speeds.items():
                values.append(tokens_per_second(args, mode, folder))
                note(f"{number}/{args.rounds}, {mode}: {values[-1]:,.0f} tokens/s")

    rows = []
    for mode in args.modes:
        shares = [two / one for two, one in zip(speeds[mode], speeds[ALONE], strict=True)]
        target = f"{TARGET:.0%}: {verdict(statistics.median(shares) >= TARGET)}"
        rows.append([mode, summary(speeds[mode]), summary(speeds[ALONE]), summary(shares, "{:.0%}"), target])
    print_table(["Tokens/s", "Two ranks of one thread", "One rank of two", "Share", "Target"], rows)


if __name__ == "__main__":
    main()
