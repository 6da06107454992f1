"""The tables behind `make bench`, with a stand-in for each program that prints known figures."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from program import PROGRAM, ROOT

# Each call is logged, and takes the next of a figure's values if it has a list of them for that command.
STAND_IN = """#!{python} -S
import json, os, sys
with open({log!r}, "a+") as log:
    log.seek(0)
    call = " ".join([os.path.basename(sys.argv[0]), *sys.argv[1:3]])
    earlier = sum(line.startswith(call) for line in log)
    held = map(os.environ.get, ["LATHE_ISA", "ONEDNN_MAX_CPU_ISA"])
    print(call, *sys.argv[3:], *held, file=log)
if sys.argv[1] == "export":
    open(sys.argv[sys.argv.index("--out") + 1], "w").close()
figures = {{key: x[earlier % len(x)] if type(x) is tuple else x for key, x in {figures!r}.items()}}
print(json.dumps([figures] if "llama-bench" in call else figures))
"""
INFO = {
    "device": "cpu",
    "dtype": "bf16",
    "threads": 2,
    "instruction_set": "avx2",
    "instruction_sets": ["avx2"],
}
# As peer.py does, it calls `timed` for each step of fine-tuning. A step takes a second.
PEER = """
import sys, types
torch = types.SimpleNamespace(__version__="0")
def timed(work, repeats):
    return [1.0] * repeats
def main():
    for _ in range(int(sys.argv[sys.argv.index("--steps") + 1]) + 1):
        timed(None, 1)
"""


def compare(folder, *words):
    """The rows by their first cell, and their rival if they have one."""
    line = [
        sys.executable,
        ROOT / "bench/compare.py",
        "--rounds",
        "2",
        "--json",
        folder / "bench.json",
        *words,
    ]
    done = subprocess.run(line, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    cells = [[cell.strip() for cell in row.split("|")[1:-1]] for row in done.stdout.splitlines()]
    return {(row[0], row[3]) if len(row) == 8 else row[0]: row[1:] for row in cells if row}, done.stderr


def stand_in(folder, name, **figures):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    log = str(folder / "calls")
    path.write_text(STAND_IN.format(python=sys.executable, log=log, figures=INFO | figures))
    path.chmod(0o755)
    return path


def contest(folder, ours, theirs, *words):
    ours = {"peak_gib": 1, "matmul_gflops": 1, "read_gb_per_s": 1, "weight_bytes": 269e6} | ours
    theirs = {"tokens_per_s": 100, "peak_gib": 4, "matmul_gflops": 1000, "read_gb_per_s": 100} | theirs
    stand_in(folder, "peers/peer.py", **theirs)
    program = stand_in(folder, "lathe", **ours)
    return compare(folder, "--lathe", program, "--shared", folder, "--fresh-peer", *words)[0]


def calls(folder, program):
    return [line for line in (folder / "calls").read_text().splitlines() if line.startswith(program)]


@pytest.mark.parametrize(
    ("speed", "peak", "products", "lora", "pretrain", "rollouts"),
    [
        (400, 1, 1000, "3x: met; 0.25 of the memory: met", "met", "met"),
        (290, 1.1, 1000, "3x: MISSED; 0.25 of the memory: MISSED", "met", "MISSED"),
        (170, 1, 188, "3x: MISSED; 0.25 of the memory: met", "met by share of limit", "MISSED"),
        (170, 1, 189, "3x: MISSED; 0.25 of the memory: met", "MISSED", "MISSED"),
    ],
)
def test_targets(tmp_path, speed, peak, products, lora, pretrain, rollouts):
    names = ["finetune", "pretrain", "generate-64"]
    ours, theirs = {"tokens_per_s": speed, "peak_gib": peak}, {"matmul_gflops": products}
    table = contest(tmp_path, ours, theirs, "--rounds", "1", "--workloads", "machine", *names)
    assert [table[name, "PyTorch"][6] for name in names] == [lora, f"1.75x: {pretrain}", f"4x: {rollouts}"]
    assert table["finetune", "PyTorch"][1] == f"{speed * 0.55 / products:.0%} of products"


def test_ratios_and_shares_are_taken_within_each_round(tmp_path):
    ours = {"tokens_per_s": (100, 200, 300)}
    theirs = {"tokens_per_s": (25, 100, 50), "read_gb_per_s": (26.9, 107.6, 80.7)}
    table = contest(tmp_path, ours, theirs, "--workloads", "machine", "generate=3", "prefill=1")
    assert table["generate", "PyTorch"][:2] == ["200.0 ±50%", "100% ±25% of bandwidth (90%: met)"]
    assert table["generate", "PyTorch"][4] == "4.00x ±50%"
    order = [line.split()[2] for line in calls(tmp_path, "lathe bench")]
    assert order == ["machine", "generate", "prefill", "machine", "generate", "machine", "generate"]


def test_llama_cpp_adapters_and_avx2_join_the_saved_figures(tmp_path):
    stand_in(tmp_path, "llama-bench", avg_ts=250, model_n_params=134_515_008, build_commit="")
    names = ["prefill=1", "generate-int4=1", "adapter-v2=1"]
    contest(tmp_path, {"tokens_per_s": 400}, {}, "--llama-cpp", tmp_path, "--workloads", *names)
    contest(tmp_path, {"tokens_per_s": 200}, {}, "--workloads", "avx2-pretrain=1")
    assert calls(tmp_path, "lathe bench")[-1].endswith("--dtype f32 avx2 AVX2")
    assert calls(tmp_path, "peer.py")[-1].endswith("--dtype f32 avx2 AVX2")
    table = contest(tmp_path, {}, {}, "--workloads")
    ratio, memory, target = table["prefill", "llama.cpp"][4:]
    assert (ratio, memory[:7], target) == ("1.60x", "1.00 / ", "2x: MISSED")
    assert table["generate-int4", "llama.cpp"][6] == "1x: met"
    assert table["adapter-v2", "Lathe's LoRA"][6] == "0.9x: met"
    assert table["pretrain", "PyTorch"][4] == "2.00x"
    labels = set(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())
    assert {"Decoding, int4", "Lathe 400 tokens/s", "llama.cpp 250", "1.60×", "transformers 100"} <= labels


def test_a_resident_peer_takes_new_examples_each_round(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from resident_peer import ResidentPeer
    from runner import Runner

    (tmp_path / "peer.py").write_text(PEER)
    (tmp_path / "lengths.txt").write_text("1 2 30 40 500")
    peer = ResidentPeer(Runner(PROGRAM, tmp_path, "cpu", "any"), "finetune", "--batch 2", 2)
    assert [peer.turn(1)["tokens_per_s"] for _ in range(2)] == [70, 501]
    peer.close()


def test_scaling_holds_time_to_the_arithmetic(tmp_path):
    table = contest(
        tmp_path, {"tokens_per_s": (1000, 500, 1000), "peak_gib": (1, 1, 2)}, {}, "--workloads", "scaling=1"
    )
    assert table["pretrain, 4 x 256: length"] == ["20.0x", "12.7x: MISSED", "1,024 to 1,024", "1,247: met"]
    assert table["pretrain, 4 x 256: batch"] == ["10.0x", "10.0x: met", "1,024 to 2,048", "1,024: MISSED"]


def test_without_the_shared_folder_lathe_runs_alone(tmp_path):
    table, notes = compare(tmp_path, "--lathe", PROGRAM, "--shape", "llama-tiny", "--workloads", "prefill")
    assert "PyTorch is skipped" in notes
    assert "LLAMA_CPP=DIR" in notes
    assert "±" in table["prefill", "-"][0]
    assert not (tmp_path / "speed.svg").exists()


@pytest.mark.long
@pytest.mark.needs("shared")
@pytest.mark.parametrize("flags", ["finetune --batch 4", "pretrain --batch 2 --seq 32", "generate --batch 2"])
def test_a_resident_peer_counts_tokens_as_the_script_does(flags):
    """It is asked for every step, so the script goes on to print its own figure."""
    script = [ROOT / "bench/resident_peer.py", Path(os.environ["SHARED"]) / "peers/peer.py"]
    line = [sys.executable, *script, *flags.split(), "--shape", "llama-tiny", "--steps", "1"]
    done = subprocess.run(line, input="\n" * 3, capture_output=True, text=True, check=True)
    *_, last_step, own = map(json.loads, done.stdout.splitlines())
    assert last_step["tokens_per_s"] == pytest.approx(own["tokens_per_s"], abs=1e-3)
