"""Times a workload's steps, either all at once or one for each request."""

import resource
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

Figures = dict[str, float]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Benchmark:
    step: Callable[[], int]  # runs the next step, and returns the number of tokens that count
    warmup_steps: int


def stopwatch(work: Callable[[], Result], device: str) -> tuple[Result, float]:
    """The result, and the seconds until the device has finished."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    result = work()
    synchronize()
    return result, time.perf_counter() - started


def peak_gib(device: str) -> float:
    """As in `lathe bench`: the tensors on a GPU, and the whole process on a CPU."""
    if device == "cuda":
        return float(torch.cuda.max_memory_allocated()) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def warm_up(benchmark: Benchmark, device: str) -> Figures:
    seconds = [stopwatch(benchmark.step, device)[1] for _ in range(benchmark.warmup_steps)]
    return {"first_step_s": seconds[0]}


def throughput(benchmark: Benchmark, device: str) -> float:
    tokens, seconds = stopwatch(benchmark.step, device)
    return tokens / seconds


def measure(benchmark: Benchmark, device: str, steps: int) -> Figures:
    figures = warm_up(benchmark, device)
    return figures | {"tokens_per_s": statistics.median(throughput(benchmark, device) for _ in range(steps))}


def serve(benchmark: Benchmark, device: str, requests: Iterable[str]) -> Iterator[Figures]:
    """Answers once when it is warm, and then with one timed step for each request."""
    figures = warm_up(benchmark, device)
    yield figures
    for _ in requests:
        yield figures | {"tokens_per_s": throughput(benchmark, device)}
