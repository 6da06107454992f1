"""Trains on every GPU of this machine at each ZeRO stage, and compares the losses with one GPU's.

scripts/gpu-check runs it, and sets the import path. On the CPU it is a dry run on two ranks.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from launching import mpirun, run
from program import DEVICE, command_line, lathe, metrics_of

MOST_GAP = 1e-4
NOT_CHECKED = 3
RUN = {
    "data": __file__,
    "tokenizer": "bytes",
    "layers": 2,
    "hidden": 128,
    "seq": 32,
    "batch": 12,
    "steps": 10,
}


def pretrain_on(ranks, out, status=0, **flags):
    return run(mpirun(ranks) + command_line("pretrain", out=out, rank_timeout=60, **RUN, **flags), status)


def losses_on(ranks, out, **flags):
    pretrain_on(ranks, out, **flags)
    return [row["loss"] for row in metrics_of(out)]


def count_devices():
    if DEVICE != "cuda":
        return 2
    return sum(name.startswith("cuda:") for name in json.loads(lathe("info", json=True).stdout)["devices"])


def main():
    devices = count_devices()
    if devices < 2 or not shutil.which("mpirun"):
        print("This part needs two GPUs or more, and Open MPI's mpirun.")
        sys.exit(NOT_CHECKED)
    passed = True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        alone = losses_on(1, folder / "alone")
        for stage in range(4):
            losses = losses_on(devices, folder / f"zero-{stage}", zero=stage, max_tokens=64)
            gap = max(abs(a - b) for a, b in zip(losses, alone, strict=True))
            print(f"ZeRO-{stage} on {devices} ranks: the largest gap to one rank's loss is {gap:.1e}")
            passed &= gap <= MOST_GAP
        # Only 16-bit types reach cuDNN, whose plans have to be made on each rank's own GPU.
        pretrain_on(devices, folder / "bf16", dtype="bf16")
        if DEVICE == "cuda":
            crowded = pretrain_on(devices + 1, folder / "crowded", status=2)
            print(f"One rank too many: {crowded.stderr[-1000:]}")
            passed &= "have the same GPU" in crowded.stderr
    sys.exit(not passed)


if __name__ == "__main__":
    main()
