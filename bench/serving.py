"""Time lathe serve and llama-server in turn, under 16 clients of mixed lengths, on the same weights.

It is also the part `serving` of `make bench`.
"""

import argparse
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from report import values
from rounds import Round
from runner import Figures, Runner, run
from serving_clients import ANSWERS, CLIENTS, PROMPTS, Request, health_ms, running, time_clients, workload
from tables import note, print_table, summary, verdict
from workloads import DEFAULT_MODEL, LATHE, LLAMA_CPP, TARGET_SHAPE

LEAST_THROUGHPUT_RATIO = 1.5
WAVES = 2
IDLE = 1000
CONTEXT = 1024
assert max(PROMPTS) + max(ANSWERS) <= CONTEXT

# What is tried for llama-server, a setting at a time. The first value of each is where the search starts.
THEIR_CHOICES = {
    "weights": ["bf16", "fp16", "f32"],
    "attention": ["--flash-attn on", "--flash-attn off"],
    "cache": ["--kv-unified", "--no-kv-unified"],
    "batch": ["--batch-size 2048", "--batch-size 512"],
}


class LlamaServer:
    def __init__(self, runner: Runner, program: Path, model: str, folder: Path) -> None:
        self.runner, self.program, self.model, self.folder = runner, program, model, folder
        self.threads = runner.lathe("info", "--json")["threads"]
        self.best = {name: choices[0] for name, choices in THEIR_CHOICES.items()}

    def gguf(self, dtype: str) -> Path:
        file = self.folder / f"serving-{dtype}" / "model.gguf"
        if not file.exists():
            file.parent.mkdir()
            words = ["export", "--model", self.model, "--format", "gguf", "--dtype", dtype, "--out", file]
            run(self.runner.program, *words)
        return file

    def turn(self, clients: list[list[Request]], settings: dict[str, str]) -> Figures:
        # Its cache of old prompts in RAM could only cost time here.
        flags = f"-t {self.threads} -ngl 0 --parallel {CLIENTS} -c {CLIENTS * CONTEXT} --cache-ram 0"
        chosen = " ".join(value for name, value in settings.items() if name != "weights")
        line = [str(self.program), "-m", str(self.gguf(settings["weights"])), *flags.split(), *chosen.split()]
        with running(line, self.runner.environment()) as port:
            return time_clients(port, clients)

    def tune(self, scale: float) -> None:
        """Keeps the settings with the highest throughput on a smaller workload."""

        @functools.cache
        def speed(share: float, *chosen: str) -> float:
            settings = dict(zip(THEIR_CHOICES, chosen, strict=True))
            figure = self.turn(workload(0, 1, scale * share), settings)["tokens_per_s"]
            note(f"serving: llama-server with {', '.join(chosen)}: {figure:.1f} tokens/s")
            return figure

        for name, choices in THEIR_CHOICES.items():
            share = 0.1 if name == "weights" else 0.5  # a type that the CPU lacks is ten times as slow
            trials = [self.best | {name: choice} for choice in choices]
            speeds = [speed(share, *settings.values()) for settings in trials]
            self.best = trials[speeds.index(max(speeds))]
        note(f"serving: llama-server runs with {', '.join(self.best.values())}")


def lathe_turn(runner: Runner, model: str, clients: list[list[Request]]) -> Figures:
    with running(runner.lathe_line("serve", "--model", model), runner.environment()) as port:
        figures = time_clients(port, clients)
        alone, crowded = zip(*[(health_ms(port, 0), health_ms(port, IDLE)) for _ in range(7)], strict=True)
        return figures | {"health_ms": median(alone), "idle_health_ms": median(crowded)}


def measure(
    runner: Runner, model: str, llama_cpp: Path | None, folder: Path, rounds: int, scale: float = 1
) -> Iterator[Round]:
    rival = None
    if llama_cpp and (llama_cpp / "llama-server").is_file() and runner.device == "cpu":
        rival = LlamaServer(runner, llama_cpp.resolve() / "llama-server", model, folder)
        rival.tune(scale)
    else:
        note("serving: without the CPU and a llama-server in LLAMA_CPP, Lathe runs alone.")
    for number in range(1, rounds + 1):
        clients = workload(number, WAVES, scale)
        turns = {LATHE: lathe_turn(runner, model, clients)}
        if rival:
            turns[LLAMA_CPP] = rival.turn(clients, rival.best)
        note(f"serving {number}/{rounds}: {json.dumps(turns)}")
        yield turns


def print_results(rounds: list[Round]) -> None:
    def row(title: str, key: str, form: str) -> tuple[list[str], float | None]:
        ratios = [one[LATHE][key] / one[LLAMA_CPP][key] for one in rounds if LLAMA_CPP in one]
        figures = [summary(values(rounds, who, key), form) for who in (LATHE, LLAMA_CPP)]
        return [title, *figures, summary(ratios, "{:.2f}")], median(ratios) if ratios else None

    speed, faster = row("sampled tokens/s", "tokens_per_s", "{:.1f}")
    typical, _ = row("first token, median, s", "first_token_p50", "{:.2f}")
    slow, longer = row("first token, 95th percentile, s", "first_token_p95", "{:.2f}")
    rows = [
        [*speed, f"{LEAST_THROUGHPUT_RATIO}: {verdict(faster >= LEAST_THROUGHPUT_RATIO)}" if faster else "-"],
        [*typical, "-"],
        [*slow, f"below 1: {verdict(longer < 1)}" if longer else "-"],
    ]
    print_table([f"Serving {CLIENTS} clients", "Lathe", "llama-server", "Ratio", "Target"], rows)
    times = [summary(values(rounds, LATHE, key), "{:.3f}") for key in ("health_ms", "idle_health_ms")]
    ratio = summary([one[LATHE]["idle_health_ms"] / one[LATHE]["health_ms"] for one in rounds], "{:.2f}")
    print_table(["Idle connections", "None", f"{IDLE:,}", "Ratio"], [["/health, ms", *times, ratio]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lathe", type=Path, default=Path("build/lathe"), help="the program")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of a llama-server built for this machine")
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"default: {DEFAULT_MODEL}")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--scale", type=float, default=1, help="shortens prompts and answers, for a trial")
    args = parser.parse_args()
    if args.rounds < 1 or not 0 < args.scale <= 1:
        parser.error("--rounds must be at least 1, and --scale above 0 and at most 1")
    for path in (args.lathe, *([args.llama_cpp / "llama-server"] if args.llama_cpp else [])):
        if not path.is_file():
            parser.error(f"{path} does not exist")
    runner = Runner(args.lathe.resolve(), None, "cpu", TARGET_SHAPE, rival="none")
    with tempfile.TemporaryDirectory() as folder:
        print_results(
            list(measure(runner, args.model, args.llama_cpp, Path(folder), args.rounds, args.scale))
        )


if __name__ == "__main__":
    main()
