"""The parts of `make bench` that time DPO and GRPO."""

import importlib
import subprocess
import sys

from program import PROGRAM, ROOT


def test_the_verdicts_follow_the_ratios(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    bench = importlib.import_module("post_training")
    turns = {"Lathe": {"seconds": 5, "peak_gib": 1}, "TRL": {"seconds": 45, "peak_gib": 5}}
    speed, memory, parts = bench.table_rows("grpo", [turns | {bench.PARTS: {"seconds": 4}}])
    assert speed[1:] == ["5.00 s (9.0x)", "45.00 s", "10x as fast", "MISSED"]
    assert memory[1:] == ["1.00 GiB (0.20)", "5.00 GiB", "at most 0.25", "met"]
    assert parts[1:] == ["5.00 s (1.25)", "4.00 s", "at most 1.2", "MISSED"]
    assert [row[-1] for row in bench.table_rows("dpo", [turns])] == ["met", "met"]


def test_lathe_runs_both_workloads(small_grpo, tmp_path):
    line = [sys.executable, ROOT / "bench/compare.py", "--lathe", PROGRAM, "--json", tmp_path / "bench.json"]
    line += ["--model", small_grpo["model"], "--shape", "llama-tiny", "--workloads", "dpo=1", "grpo=1"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "dpo 1/1" in done.stderr and "| GRPO, a step against its rollouts and LoRA" in done.stdout
