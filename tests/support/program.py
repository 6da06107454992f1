"""Runs the lathe program as a user would.

LATHE_BUILD names the build folder (default: build), and LATHE_DEVICE the device (default: cpu).
"""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAM = Path(os.environ.get("LATHE_BUILD", ROOT / "build")).resolve() / "lathe"
DEVICE = os.environ.get("LATHE_DEVICE", "cpu")
PEAK_OF_CHILD = (
    "import os, sys; _, status, use = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0); "
    "print('', use.ru_maxrss); sys.exit(status != 0)"
)


def command_line(*words, **flags):
    """lora_rank=4 becomes --lora-rank 4, and dry_run=True becomes --dry-run. None leaves a flag out."""
    line = [PROGRAM, *words]
    for name, value in ({"device": DEVICE, "dtype": "f32"} | flags).items():
        if value is not None:
            line += ["-n" if name == "n" else "--" + name.replace("_", "-")]
            line += [] if value is True else [value]
    return [str(word) for word in line]


def lathe(*words, status=0, stdin="", **flags):
    line = command_line(*words, **flags)
    done = subprocess.run(line, input=stdin, capture_output=True, encoding="utf-8", timeout=600)
    assert done.returncode == status, f"{' '.join(line)}\n{done.stderr}"
    return done


def refusal(*words, **flags):
    """The message of a command that must end with the status for bad input, and print no result."""
    done = lathe(*words, status=2, **flags)
    assert done.stdout == ""
    return done.stderr


def peak_bytes(*words, **flags):
    """By a small parent, because a child's peak starts from its parent's size."""
    done = subprocess.run(
        [sys.executable, "-Sc", PEAK_OF_CHILD, *command_line(*words, **flags)],
        capture_output=True,
        check=True,
    )
    return 1024 * int(done.stdout.split()[-1])


def rows_of(text):
    return [json.loads(line) for line in text.split("\n") if line]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def metrics_of(folder, key="loss"):
    return [row for row in rows_of((folder / "metrics.jsonl").read_text()) if key in row]
