"""Reward commands for tests, and what a GRPO run leaves behind."""

import shlex
import sys

import pytest
from program import lathe, rows_of, write_rows


def reward_command(expression):
    """A command that prints `expression` for each sample, which is `row`. Its tokens are `ids`."""
    code = (
        "import json, os, sys, time\nfor line in sys.stdin:\n"
        f" row = json.loads(line); ids = row['completion_ids']; print({expression})"
    )
    return shlex.join([sys.executable, "-ISc", code])


# It differs from sample to sample.
DENSE = reward_command("sum(ids) % 17 / 17")


@pytest.fixture(scope="session")
def small_grpo(tmp_path_factory):
    """The flags of a run that takes milliseconds, without a reward."""
    folder = tmp_path_factory.mktemp("grpo")
    (folder / "text.txt").write_text("".join(f"Turn {i} of the handle.\n" for i in range(200)))
    lathe(
        "pretrain",
        data=folder / "text.txt",
        out=folder / "base",
        layers=1,
        hidden=16,
        heads=2,
        seq=31,
        steps=2,
    )
    rows = [{"prompt": "Turn " * (1 + i % 3) + str(i), "answer": str(i % 10)} for i in range(12)]
    files = {"model": folder / "base", "data": write_rows(folder / "rows.jsonl", rows)}
    return files | {"batch": 3, "n": 4, "max_new_tokens": 6, "steps": 4, "lr": 0.01, "threads": 1}


def samples_of(folder):
    return rows_of((folder / "samples.jsonl").read_text())
