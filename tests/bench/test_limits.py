"""The shares of bench/limits.py, with a stand-in for the program that prints known figures."""

import subprocess
import sys

from program import ROOT

STAND_IN = """#!{python} -S
import json, sys
with open({log!r}, "a+") as log:
    log.seek(0)
    rounds = log.read().count("bench machine")
    print(*sys.argv[1:], file=log)
print(json.dumps({{
    "dtype": "f32", "instruction_set": "avx2", "threads": 2, "peak_gib": 3, "weight_bytes": 1e8,
    "matmul_gflops": (103, 206, 1030, 0)[rounds], "read_gb_per_s": 10, "gflop_per_token": 0.515,
    "tokens_per_s": 170 if "int8" in sys.argv else 100,
}}))
"""


def limits(folder, *words):
    program, log = folder / "lathe", folder / "log"
    program.write_text(STAND_IN.format(python=sys.executable, log=str(log)))
    program.chmod(0o755)
    line = [sys.executable, ROOT / "bench/limits.py", "--lathe", program, "--no-pytorch", *words]
    return subprocess.run(line, capture_output=True, encoding="utf-8")


def test_each_share_is_the_median_over_the_limits_of_its_own_rounds(tmp_path):
    done = limits(tmp_path, "lora-4096=3", "decoding=1", "prefill-1b-int8=2", "lora-gemma4-300m=1")
    assert done.returncode == 0, done.stderr
    cells = [[cell.strip() for cell in row.split("|")[1:-1]] for row in done.stdout.splitlines()]
    rows = {row[0]: (row[1], row[3], row[5]) for row in cells if len(row) == 6}
    assert rows["lora-4096"] == ("3", "50% ±90% of the product rate", "70%: MISSED; 2.5 GiB: MISSED")
    assert rows["decoding"] == ("1", "100% of the memory rate", "85%: met")
    assert rows["prefill-1b-int8"] == ("2", "1.70x ±0% prefill-1b", "1.60x: met")
    assert rows["prefill-1b"] == ("2", "-", "-")
    assert rows["lora-gemma4-300m"] == ("1", "50% of the product rate", "-")
    assert "a quarter of llama-1b" in done.stdout


def test_full_shortens_nothing_and_an_unknown_row_is_refused(tmp_path):
    assert limits(tmp_path, "prefill-1b=1", "--full").returncode == 0
    calls = (tmp_path / "log").read_text()
    assert "--shape llama-1b" in calls and "--untimed" not in calls
    assert "expected ROW or ROW=ROUNDS" in limits(tmp_path, "prefil").stderr
