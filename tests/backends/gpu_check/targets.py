"""Times one group of workloads against the targets for an H100, and writes its rows of the table.

scripts/gpu-check runs it, and sets the import path. On the CPU it is a dry run of a tiny shape.
"""

import argparse
import functools
import json
import os
import random
import re
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import post_training
from program import DEVICE, PROGRAM, ROOT, command_line, lathe
from rounds import limits_of
from runner import Runner, run
from tables import verdict
from workloads import DEFAULT_MODEL, GPU_STEPS, TARGET_SHAPE, WORKLOADS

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


def own_speed_row(workload, shape, least_speed=None):
    """Lathe alone, without the minutes that PyTorch takes to compile."""
    figures = runner_for(shape).lathe_bench(WORKLOADS[workload].command, flags_for(workload, shape)[0])
    speed, target = figures["tokens_per_s"], f"{least_speed:,} tokens/s" if least_speed else "runs"
    return [
        f"{workload} {shape}",
        f"{speed:,.0f} tokens/s",
        "-",
        target,
        verdict(speed >= (least_speed or 0)),
    ]


def bench_config(config, command, flags, disable=""):
    """Runs `lathe bench` on a model that is no preset. Returns its figures, and its warnings."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps(config), file=file, flush=True)
        line = [PROGRAM, "bench", command, "--shape", file.name, "--device", DEVICE, *flags]
        done = run(*line, environment=os.environ | ({"LATHE_CUDA_DISABLE": disable} if disable else {}))
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def odd_vocabulary_row(workload):
    """GPT-2 with its own vocabulary and with a padded one. They take turns, and the best of each counts."""
    layers, width, sizes = (1, 64, (257, 320)) if DRY_RUN else (12, 768, (50_257, 50_304))
    config = {
        "model_type": "gpt2",
        "n_layer": layers,
        "n_embd": width,
        "n_head": width // 64,
        "n_positions": 1024,
    }
    config |= {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    command, flags = WORKLOADS[workload].command, flags_for(workload, "gpt-124m")[0].split()
    rounds = [
        [bench_config(config | {"vocab_size": size}, command, flags)[0]["tokens_per_s"] for size in sizes]
        for _ in range(2)
    ]
    print(f"{workload} with vocabularies of {sizes}: {rounds}")
    odd, padded = map(max, zip(*rounds, strict=True))
    name, speed = f"{workload} gpt-124m, 50,257 tokens", f"{odd:,.0f} tokens/s ({odd / padded:.2f}x padded)"
    return [name, speed, "-", "0.95x padded", verdict(odd >= 0.95 * padded)]


def attention_times(length, disable):
    """The median microseconds of attention forward and backward in a trace, and whether cuDNN could run."""
    heads, length, tokens = (1, length // 64, 256) if DRY_RUN else (32, length, 16_384)
    config = {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 1024, "intermediate_size": 1024}
    config |= {"hidden_size": 128 * heads, "num_attention_heads": heads, "max_position_embeddings": length}
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        flags = ["--batch", tokens // length, "--seq", length, "--max-tokens", tokens, "--trace", trace]
        _, warnings = bench_config(config, "pretrain", flags, disable)
        process, *events = json.loads(trace.read_text())["traceEvents"]
    times = [
        statistics.median(event["dur"] for event in events if event["name"] == name)
        for name in ("attention", "attention_backward")
    ]
    return times, bool(
        re.search(r"sm_(9|10)\d,", process["args"]["name"])
    ) and "slower kernels" not in warnings


def attention_row(length):
    """Lathe's own kernels against cuDNN's, with 32 heads of 128."""
    (cudnn, has_cudnn), (own, _) = attention_times(length, ""), attention_times(length, "cudnn")
    print(f"attention at {length} tokens, forward and backward in microseconds: own {own}, cuDNN {cudnn}")
    name, target = f"own attention, {length:,} tokens", "60% of cuDNN"
    if not has_cudnn and not DRY_RUN:
        return [name, f"{own[0]:,.0f} and {own[1]:,.0f} us", "-", target, "not checked: cuDNN is not in use"]
    forward, backward = (theirs / ours for ours, theirs in zip(own, cudnn, strict=True))
    shares = f"{forward:.0%} of cuDNN forward, {backward:.0%} backward"
    return [name, shares, "-", target, verdict(min(forward, backward) >= 0.6)]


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
        flags = {"shape": shape, "batch": batch, "seq": seq, "steps": 3, "dtype": None}
        line = command_line("pretrain", data=text, tokenizer="bytes", out=out, **flags)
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


@functools.cache
def post_training_rows(name):
    """On the weights that MODEL names. A dry run makes a tiny model."""
    with tempfile.TemporaryDirectory() as folder:
        model = folder if DRY_RUN else os.environ.get("MODEL", DEFAULT_MODEL)
        if DRY_RUN:
            shape = {"layers": 1, "hidden": 32, "heads": 2, "seq": 64, "max_positions": 2048, "steps": 1}
            lathe("pretrain", data=ROOT / "examples/island.txt", out=folder, **shape)
            Path(folder, "chat_template.jinja").write_text(
                "{% for m in messages %}{{ m.content }}\n{% endfor %}"
            )
        rounds = post_training.measure(runner_for(TARGET_SHAPE), name, model, 1, 1 if DRY_RUN else GPU_STEPS)
        return post_training.table_rows(name, list(rounds))


PARTS = {
    # The 7B model comes last, as its weights take the longest to make.
    "quick": [
        lambda: own_speed_row("generate", "llama-1b", 850),
        lambda: own_speed_row("generate-64", "llama-1b", 25_000),
        lambda: own_speed_row("pretrain", "gpt-124m"),
        lambda: own_speed_row("pretrain", "llama-1b"),
        lambda: own_speed_row("finetune", "llama-7b", 19_000),
    ],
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
    "odd-vocabulary": [lambda: odd_vocabulary_row("pretrain"), lambda: odd_vocabulary_row("generate-64")],
    "attention": [lambda: attention_row(2048), lambda: attention_row(8192)],
    "dpo": [lambda row=row: post_training_rows("dpo")[row] for row in range(2)],
    "grpo": [lambda row=row: post_training_rows("grpo")[row] for row in range(3)],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--table", type=Path, required=True, help="rows are added to this file")
    args = parser.parse_args()
    results = []
    for measure in PARTS[args.part]:
        *row, result = measure()
        results.append("dry run of a tiny shape" if DRY_RUN else result)
        with args.table.open("a") as table:
            print("|", " | ".join([*row, results[-1]]), "|", file=table)
    if verdict(False) in results:
        sys.exit(1)


if __name__ == "__main__":
    main()
