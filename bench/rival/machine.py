"""The machine's limits: the best matmul rate and memory bandwidth that PyTorch reaches."""

from collections.abc import Callable

import torch

from rival.models import DTYPES
from rival.timing import Figures, stopwatch

# The sizes and the number of tries are those of `lathe bench machine`.
MATMUL_SIDE = {"cpu": 2048, "cuda": 8192}
READ_BYTES = 2**30  # far more than any cache holds
TRIES = 20


def best_seconds(work: Callable[[], object], device: str) -> float:
    return min(stopwatch(work, device)[1] for _ in range(TRIES))


def matmul_gflops(device: str, dtype: str) -> float:
    side = MATMUL_SIDE[device]
    # Random values, because multiplying zeros draws less power and runs at a higher clock.
    x, weight, y = torch.randn(3, side, side, device=device, dtype=DTYPES[dtype])
    return 2 * side**3 / 1e9 / best_seconds(lambda: torch.mm(x, weight.T, out=y), device)


def read_gb_per_s(device: str) -> float:
    # Filled, because pages that were never written all map to one page of zeros, which stays in the cache.
    values = torch.full((READ_BYTES // 4,), 1.0, device=device, dtype=torch.float32)
    return READ_BYTES / 1e9 / best_seconds(lambda: torch.sum(values), device)


def limits(device: str, dtype: str) -> Figures:
    return {"matmul_gflops": matmul_gflops(device, dtype), "read_gb_per_s": read_gb_per_s(device)}
