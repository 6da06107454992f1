"""Times each workload at its usual size and at ten times its length or batch, against its arithmetic.

The model is two layers of llama-135m, with a vocabulary cut so that the head keeps its share of the work.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from report import values
from rounds import Round
from runner import Figures, Runner
from tables import note, print_table, summary, verdict

LAYERS, HIDDEN, KV_WIDTH, FFN, VOCABULARY = 2, 576, 192, 1536, 4096
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "intermediate_size": FFN,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
# Operations going forward: for a token in the blocks and in the head, and for a query and a key.
BLOCKS = 2 * LAYERS * HIDDEN * (2 * HIDDEN + 2 * KV_WIDTH + 3 * FFN)
HEAD = 2 * HIDDEN * VOCABULARY
PAIR = 4 * LAYERS * HIDDEN
# A token's bytes in f32: every activation of one layer, and its keys and values in all of them.
LAYER_BYTES = 4 * (6 * HIDDEN + 2 * KV_WIDTH + 3 * FFN)
CACHE_BYTES = 4 * 2 * KV_WIDTH * LAYERS
PROMPT, DECODED = 32, 128
USUAL_STEPS = 5  # one is too short to time
ALLOWANCE = 1.1  # for noise and for the allocator


@dataclass(frozen=True)
class Job:
    command: str
    batch: int
    length: int  # of each sequence

    def tokens(self) -> int:
        """Those that `lathe bench` counts in a step."""
        return self.batch * (DECODED if self.command == "generate" else self.length)

    def operations(self) -> float:
        scored = {"prefill": 1, "generate": DECODED}.get(self.command, self.length)
        # Backward takes two matmuls for each one going forward, or one where the weight is frozen.
        matmuls, attention = {"pretrain": (3, 3), "finetune": (2, 3)}.get(self.command, (1, 1))
        pairs = self.length * (self.length + 1) / 2
        return self.batch * (matmuls * (self.length * BLOCKS + scored * HEAD) + attention * pairs * PAIR)

    def needed_bytes(self) -> int:
        if self.command in ("pretrain", "finetune"):
            # A batch runs in parts, so only one sequence's activations count, and one layer's gradients.
            return self.length * (LAYERS + 1) * LAYER_BYTES
        rows = self.batch * (PROMPT if self.command == "generate" else self.length)
        return self.batch * (self.length * CACHE_BYTES + 4 * VOCABULARY) + rows * LAYER_BYTES

    def run(self, runner: Runner) -> Figures:
        flags = f"--batch {self.batch} --steps {USUAL_STEPS if self in USUAL else 1}"
        if self.command in ("pretrain", "prefill"):
            flags += f" --seq {self.length}"
        figures = runner.lathe_bench(self.command, flags, [self.length])
        return {"seconds": self.tokens() / figures["tokens_per_s"], "peak_gib": figures["peak_gib"]}


def tenfold(job: Job, size: str) -> Job:
    return replace(job, batch=10 * job.batch) if size == "batch" else replace(job, length=10 * job.length)


USUAL = {
    Job("finetune", 16, 119): ["length", "batch"],
    Job("pretrain", 4, 256): ["length", "batch"],
    Job("prefill", 1, 512): ["length", "batch"],
    Job("generate", 1, PROMPT + DECODED): ["batch"],
    Job("generate", 64, PROMPT + DECODED): ["batch"],
}
JOBS = [job for usual, sizes in USUAL.items() for job in (usual, *(tenfold(usual, size) for size in sizes))]


def name_of(job: Job) -> str:
    return f"{job.command}, {job.batch} x {job.length:,}"


def with_small_model(runner: Runner, folder: Path) -> Runner:
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return replace(runner, shape=str(folder / "config.json"))


def measure(runner: Runner, folder: Path, rounds: int) -> Iterator[Round]:
    runner = with_small_model(runner, folder)
    for number in range(1, rounds + 1):
        turns: Round = {}
        for job in JOBS:
            turns[name_of(job)] = job.run(runner)
            note(f"scaling {number}/{rounds}, {name_of(job)}: {turns[name_of(job)]}")
        yield turns


def row_of(usual: Job, size: str, rounds: list[Round]) -> list[str]:
    large = tenfold(usual, size)
    ratios = [one[name_of(large)]["seconds"] / one[name_of(usual)]["seconds"] for one in rounds]
    arithmetic = large.operations() / usual.operations()
    before, after = (1024 * max(values(rounds, name_of(job), "peak_gib")) for job in (usual, large))
    needed = before + (large.needed_bytes() - usual.needed_bytes()) / 2**20
    time = [
        summary(ratios, "{:.1f}x"),
        f"{arithmetic:.1f}x: {verdict(median(ratios) <= ALLOWANCE * arithmetic)}",
    ]
    memory = [f"{before:,.0f} to {after:,.0f}", f"{needed:,.0f}: {verdict(after <= ALLOWANCE * needed)}"]
    return [f"{name_of(usual)}: {size}", *time, *memory]


def print_results(rounds: list[Round]) -> None:
    rows = [row_of(usual, size, rounds) for usual, sizes in USUAL.items() for size in sizes]
    print_table(["Ten times the size", "Time", "Arithmetic", "Peak MiB", "Needed"], rows)
