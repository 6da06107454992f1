"""The table behind `make bench`, with a stand-in for each program that prints known figures."""

import json
import subprocess
import sys

import pytest
from program import PROGRAM, ROOT


def compare(*words):
    line = [sys.executable, ROOT / "bench/compare.py", "--rounds", "2", *words]
    done = subprocess.run(line, capture_output=True, encoding="utf-8", check=True)
    cells = [[cell.strip() for cell in row.split("|")[1:-1]] for row in done.stdout.splitlines()]
    return {row[0]: row[1:] for row in cells if row}, done.stderr


def stand_in(path, **figures):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/usr/bin/env python3\nprint({json.dumps(figures | {'device': 'cpu'})!r})\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("speed", "peak", "ratio", "share", "targets"),
    [
        (300, 1, "3.00x", "83%", "2.5x: met; 0.33 of the memory: met"),
        (240, 2, "2.40x", "66%", "2.5x: MISSED; 0.33 of the memory: MISSED"),
    ],
)
def test_ratios_and_targets(tmp_path, speed, peak, ratio, share, targets):
    ours = stand_in(tmp_path / "lathe", tokens_per_s=speed, peak_gib=peak, matmul_gflops=1, read_gb_per_s=1)
    stand_in(tmp_path / "peers/peer.py", tokens_per_s=100, peak_gib=4, matmul_gflops=199, read_gb_per_s=100)
    table, _ = compare(
        "--lathe", ours, "--shared", tmp_path, "--workloads", "machine", "finetune", "generate"
    )
    assert table["finetune"][2] == ratio
    assert table["finetune"][4:] == [f"{share} of products", targets]
    assert table["generate"][4] == f"{speed * 0.269 / 100:.0%} of bandwidth"


@pytest.mark.parametrize(
    ("speed", "products", "pretrain", "rollouts", "decoding"),
    [
        (350, 1000, "met", "met", "3.5x: met; 85% of bandwidth: met"),
        (290, 1000, "met", "MISSED", "3.5x: MISSED; 85% of bandwidth: MISSED"),
        (140, 150, "met by share of limit", "MISSED", "3.5x: MISSED; 85% of bandwidth: MISSED"),
        (140, 160, "MISSED", "MISSED", "3.5x: MISSED; 85% of bandwidth: MISSED"),
    ],
)
def test_targets_of_pretraining_and_sampling(tmp_path, speed, products, pretrain, rollouts, decoding):
    ours = stand_in(tmp_path / "lathe", tokens_per_s=speed, peak_gib=1, matmul_gflops=1, read_gb_per_s=1)
    stand_in(
        tmp_path / "peers/peer.py", tokens_per_s=100, peak_gib=4, matmul_gflops=products, read_gb_per_s=100
    )
    names = ["pretrain", "generate-64", "generate"]
    table, _ = compare("--lathe", ours, "--shared", tmp_path, "--workloads", "machine", *names)
    assert [table[name][5] for name in names] == [f"1.5x: {pretrain}", f"3x: {rollouts}", decoding]


def test_without_the_shared_folder_lathe_runs_alone():
    table, notes = compare("--lathe", PROGRAM, "--shape", "llama-tiny", "--workloads", "prefill")
    assert "PyTorch is skipped" in notes
    assert "±" in table["prefill"][0]
    assert table["prefill"][1:3] == ["-", "-"]
