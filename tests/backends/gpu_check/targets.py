"""Times one group of workloads against the targets for an H100, and writes its rows of the table.

scripts/gpu-check runs it, and sets the import path. On the CPU it is a dry run of a tiny shape.
"""

import argparse
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from program import DEVICE, PROGRAM, command_line
from rounds import limits_of
from runner import Runner
from tables import verdict
from workloads import WORKLOADS

DRY_RUN = DEVICE == "cpu"
SHARED = Path(os.environ["SHARED"]) if "SHARED" in os.environ else None
# Two operations for each of the 6.48 billion weights in the blocks, and attention over 512 tokens.
PREFILL_7B_GFLOP_PER_TOKEN = 13.1


def flags_for(workload, shape):
    """Those for both programs, and those for PyTorch alone."""
    if DRY_RUN:
        return "--batch 2 --steps 1", ""
    return WORKLOADS[workload].flags(DEVICE, shape)


def runner_for(shape, dtype=None):
    shape = "llama-tiny" if DRY_RUN else shape
    return Runner(PROGRAM, SHARED and SHARED / "peers", DEVICE, shape, dtype, rival="own")


def speeds(workload, shape, dtype):
    """Tokens a second of Lathe in `dtype`, and of PyTorch at its fastest."""
    runner, command, also_eager = runner_for(shape), WORKLOADS[workload].command, workload == "pretrain"
    flags, torch_flags = flags_for(workload, shape)
    ours = runner_for(shape, dtype).lathe_bench(command, flags)
    print(f"{workload} {shape}, Lathe: {ours}")
    theirs = []
    variants = {torch_flags, torch_flags.replace("--compile", "") if also_eager else torch_flags}
    for variant in sorted(variants, key=len):
        theirs.append(runner.torch_bench(command, f"{flags} {variant}"))
        print(f"{workload} {shape}, PyTorch {variant}: {theirs[-1]}")
    return ours["tokens_per_s"], max(figures["tokens_per_s"] for figures in theirs)


def speed_row(workload, shape, least_speed=0, least_ratio=0.0, dtype=None):
    ours, theirs = speeds(workload, shape, dtype)
    target = [f"{least_speed:,} tokens/s"] * bool(least_speed) + [f"{least_ratio}x PyTorch"] * bool(
        least_ratio
    )
    result = verdict(ours >= max(least_speed, least_ratio * theirs))
    peer = f"{theirs:,.0f} ({ours / theirs:.2f}x)"
    name = f"{workload} {shape}, {dtype}" if dtype else f"{workload} {shape}"
    return [name, f"{ours:,.0f} tokens/s", peer, " and ".join(target), result]


def speedup_row(workload, shape, least_ratio, dtype="bf16", flag=""):
    """Against Lathe's own bf16 without `flag`. The two take turns, and the best of each counts."""
    flags = flags_for(workload, shape)[0]
    sides = [(dtype, f"{flags} {flag}"), ("bf16", flags)]
    rounds = [
        [runner_for(shape, kind).lathe_bench(workload, words)["tokens_per_s"] for kind, words in sides]
        for _ in range(2)
    ]
    name, plain_name = f"{workload} {shape}, {flag or dtype}", "LoRA" if "--method" in flag else "bf16"
    print(f"{name} and {plain_name}: {rounds}")
    ours, plain = map(max, zip(*rounds, strict=True))
    speed = f"{ours:,.0f} tokens/s ({ours / plain:.2f}x {plain_name})"
    if not least_ratio:
        return [name, speed, "-", "runs", verdict(True)]
    return [name, speed, "-", f"{least_ratio}x {plain_name}", verdict(ours >= least_ratio * plain)]


def prefill_row():
    runner = runner_for("llama-7b")
    speed = runner.lathe_bench("prefill", flags_for("prefill", "llama-7b")[0])["tokens_per_s"]
    limits = limits_of(
        {"Lathe": runner.lathe_bench("machine", ""), "PyTorch": runner.torch_bench("machine", "")}
    )
    share = speed * PREFILL_7B_GFLOP_PER_TOKEN / limits["matmul_gflops"]
    ours = f"{speed:,.0f} tokens/s ({share:.0%} of the matmul rate)"
    return ["prefill llama-7b", ours, "-", "60% of the matmul rate", verdict(share >= 0.6)]


def seconds_to_first_step():
    """From the start of the process to the first row of metrics.jsonl."""
    shape, batch, seq = ("llama-tiny", 2, 64) if DRY_RUN else ("gpt-124m", 64, 1024)
    with tempfile.TemporaryDirectory() as folder:
        text, out = Path(folder) / "text.txt", Path(folder) / "out"
        text.write_text("".join(random.Random(0).choices(string.ascii_lowercase + " ", k=4 * batch * seq)))
        run = {"shape": shape, "batch": batch, "seq": seq, "steps": 3, "dtype": None}
        line = command_line("pretrain", data=text, tokenizer="bytes", out=out, **run)
        started, metrics = time.perf_counter(), out / "metrics.jsonl"
        with subprocess.Popen(line) as process:
            while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                time.sleep(0.005)
            seconds = time.perf_counter() - started
        if process.returncode != 0:
            sys.exit(f"{' '.join(line)} ended with status {process.returncode}")
        return seconds


def start_row():
    """The first run may find the driver's and cuDNN's caches empty."""
    first, second = seconds_to_first_step(), seconds_to_first_step()
    return [
        "start to the first step's end, gpt-124m",
        f"{first:.2f} s, then {second:.2f} s",
        "-",
        "4 s",
        verdict(first <= 4),
    ]


PARTS = {
    "lora": [lambda: speed_row("finetune", "llama-7b", 19_000, 3)],
    "gpt-124m": [lambda: speed_row("pretrain", "gpt-124m", least_ratio=1.1)],
    "llama-1b": [lambda: speed_row("pretrain", "llama-1b", least_ratio=1.2)],
    "gpt-1.5b": [lambda: speed_row("pretrain", "gpt-1.5b", least_ratio=1.1)],
    "decode": [
        lambda: speed_row("generate", "llama-1b", 850),
        lambda: speed_row("generate", "llama-7b", 190),
    ],
    "rollouts": [lambda: speed_row("generate-64", "llama-1b", 25_000)],
    "prefill": [prefill_row],
    "start": [start_row],
    "quantized": [
        lambda: speedup_row("generate", "llama-7b", 1, flag="--quantize int8"),
        lambda: speedup_row("generate", "llama-7b", 1, flag="--quantize int4"),
    ],
    "adapters": [
        lambda: speedup_row("finetune", "llama-7b", 1, flag="--method adapter"),
        lambda: speedup_row("finetune", "llama-7b", 0.9, flag="--method adapter-v2"),
        lambda: speedup_row("finetune", "llama-7b", None, flag="--quantize int4"),
    ],
    "fp8": [
        lambda: speedup_row("pretrain", "llama-1b", 1.25, "fp8"),
        lambda: speedup_row("finetune", "llama-7b", 1.25, "fp8"),
    ],
    "fp8-lora": [lambda: speed_row("finetune", "llama-7b", 24_000, dtype="fp8")],
    "fp8-llama-1b": [lambda: speed_row("pretrain", "llama-1b", least_ratio=1.5, dtype="fp8")],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--table", type=Path, required=True, help="rows are added to this file")
    args = parser.parse_args()
    results = []
    for measure in PARTS[args.part]:
        *row, result = measure()
        results.append("dry run of llama-tiny" if DRY_RUN else result)
        with args.table.open("a") as table:
            print("|", " | ".join([*row, results[-1]]), "|", file=table)
    if verdict(False) in results:
        sys.exit(1)


if __name__ == "__main__":
    main()
