"""Times llama.cpp on files that `lathe export` writes."""

import json
import sys
from pathlib import Path

from runner import Figures, Runner, run, time_output
from workloads import TARGET_SHAPE, TARGET_SHAPE_PARAMETERS

# Only Lathe's time for decoding includes the prompt.
FLAGS = {"generate": "-p 0 -n 128 -d 32", "prefill": "-p 512 -n 0"}


class LlamaBench:
    def __init__(self, runner: Runner, programs: Path, model: str, folder: Path) -> None:
        self.runner, self.programs, self.model, self.folder = runner, programs, model, folder
        self.threads = runner.lathe("info", "--json")["threads"]

    def gguf(self, quantize: str | None) -> Path:
        file = self.folder / (quantize or "bf16") / "model.gguf"
        if not file.exists():
            file.parent.mkdir()
            flags = ["--quantize", quantize] if quantize else ["--dtype", "bf16"]
            words = ["export", "--model", self.model, "--format", "gguf", "--out", file]
            run(self.runner.program, *words, *flags)
        return file

    def turn(self, command: str, quantize: str | None, steps: int) -> Figures:
        """With or without flash attention, whichever is faster."""
        flags = f"{FLAGS[command]} -t {self.threads} -ngl 0 -fa 0,1 -r {steps} -o json".split()
        text, usage = time_output(
            [str(self.programs / "llama-bench"), "-m", str(self.gguf(quantize)), *flags]
        )
        best = max(json.loads(text), key=lambda one: one["avg_ts"])
        if self.runner.shape == TARGET_SHAPE and best["model_n_params"] != TARGET_SHAPE_PARAMETERS:
            sys.exit(f"{self.model} has {best['model_n_params']:,} parameters, so it is no {TARGET_SHAPE}.")
        return {
            "tokens_per_s": best["avg_ts"],
            "peak_gib": usage["peak_gib"],
            "llama.cpp": best["build_commit"],
        }
